"""Reads NVML and Linux's hwmon. Run as a program, it prints a sample a line until its standard input closes.

A reading that the hardware does not give is None.
"""

import json
import os
import select
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

SensorSample = dict[str, dict[str, float | None]]
"""A sample holds the readings of each part, such as `GPU 0` or `nct6775 fan1`."""

GPU = "GPU "
POLL_SECONDS = 5.0


def hwmon_chips() -> list[Path]:
    return sorted(Path(os.environ.get("PHALANX_HWMON") or "/sys/class/hwmon").glob("hwmon*"))


def read_sensors(uuids: Sequence[str]) -> SensorSample:
    """Takes one sample. `uuids` are those of the node's GPUs in PyTorch's order, which NVML's numbers do not follow."""
    return read_hwmon() | (read_nvml(uuids) if uuids else {})


def read_hwmon() -> SensorSample:
    sample: SensorSample = {}
    seen: Counter[str] = Counter()
    for chip in hwmon_chips():
        name = _text(chip / "name") or chip.name
        if name == "drivetemp":  # Asking can wake a disk.
            continue
        seen[name] += 1
        if seen[name] > 1:
            name = f"{name}#{seen[name]}"
        for path in sorted(chip.glob("fan*_input")):
            sample[f"{name} {path.name.removesuffix('_input')}"] = {"rpm": _number(path, 1)}
        for path in sorted(chip.glob("temp*_input")):
            sensor = path.name.removesuffix("_input")
            celsius, critical = (_number(chip / f"{sensor}_{each}", 1000) for each in ("input", "crit"))
            # A header with nothing on it reads as the end of its scale.
            real = celsius is not None and 0 < celsius < 125
            sample[f"{name} {sensor}"] = {"celsius": celsius if real else None, "critical_celsius": critical or None}
    return sample


def read_nvml(uuids: Sequence[str]) -> SensorSample:
    nvml: Any = None
    with suppress(Exception):  # Without the package or the driver, each reading below fails in its turn.
        nvml = import_module("pynvml")
        nvml.nvmlInit()
    sample = {f"{GPU}{index}": _read_gpu(nvml, uuid) for index, uuid in enumerate(uuids)}
    with suppress(Exception):  # An open handle would stand in the way of resetting a GPU.
        nvml.nvmlShutdown()
    return sample


def _gpu_handle(nvml: Any, uuid: str) -> Any:
    """Returns NVML's handle of a GPU. PyTorch does not say whether an id is a MIG instance's. An instance has no
    sensors, so its GPU's are read.
    """
    try:
        return nvml.nvmlDeviceGetHandleByUUID(uuid)
    except nvml.NVMLError:
        instance = nvml.nvmlDeviceGetHandleByUUID("MIG-" + uuid.removeprefix("GPU-"))
        return nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)


def _read_gpu(nvml: Any, uuid: str) -> dict[str, float | None]:
    def get(name: str, *arguments: int) -> Any:
        return getattr(nvml, f"nvmlDeviceGet{name}")(_gpu_handle(nvml, uuid), *arguments)

    def remapped_rows() -> dict[str, int]:
        return dict(zip(("corrected", "uncorrected", "pending", "failed"), get("RemappedRows"), strict=True))

    def errors(kind: int) -> int:
        return get("TotalEccErrors", kind, nvml.NVML_VOLATILE_ECC)

    # Where there are two calls, old drivers lack the first and NVIDIA means to remove the second.
    return {
        "celsius": _first(
            lambda: get("TemperatureV", nvml.NVML_TEMPERATURE_GPU),
            lambda: get("Temperature", nvml.NVML_TEMPERATURE_GPU),
        ),
        "throttle": _first(lambda: get("CurrentClocksEventReasons"), lambda: get("CurrentClocksThrottleReasons")),
        "clock_mhz": _first(lambda: get("ClockInfo", nvml.NVML_CLOCK_SM)),
        "watts": _first(lambda: get("PowerUsage") / 1000),
        "limit_watts": _first(lambda: get("EnforcedPowerLimit") / 1000),
        "fan_percent": _first(lambda: get("FanSpeed")),
        "rpm": _first(lambda: get("FanSpeedRPM")),
        "single_bit_errors": _first(lambda: errors(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED)),
        "double_bit_errors": _first(lambda: errors(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)),
        "remap_pending": _first(lambda: remapped_rows()["pending"]),
        "remap_failed": _first(lambda: remapped_rows()["failed"]),
    }


def _first(*calls: Callable[[], float]) -> float | None:
    """Returns the result of the first call that succeeds, or None if the hardware answers none of them."""
    for call in calls:
        with suppress(Exception):
            return call()
    return None


def _text(path: Path) -> str | None:
    with suppress(OSError, ValueError):
        return path.read_text().strip()
    return None


def _number(path: Path, scale: int) -> float | None:
    return _first(lambda: int(_text(path) or "") / scale)


def _poll(uuids: Sequence[str]) -> None:
    seconds = _first(lambda: max(0.01, float(os.environ["PHALANX_SENSOR_SECONDS"]))) or POLL_SECONDS
    with suppress(BrokenPipeError), open(sys.stdout.fileno(), "w", buffering=1) as lines:  # noqa: PTH123
        while True:
            print(json.dumps(read_sensors(uuids)), file=lines)
            if select.select([sys.stdin], [], [], seconds)[0]:
                return


if __name__ == "__main__":
    _poll(sys.argv[1:])

"""Scripted sensors: a fake NVML, and a folder laid out as hwmon's."""

import os
import sys
import time
from random import Random
from types import SimpleNamespace

import pynvml
import pytest

from phalanx.health.sensors import read_hwmon, read_nvml
from phalanx.health.telemetry import TelemetryHistory
from phalanx.health.telemetry_summary import against_peers, summarise
from phalanx.runtime.agent.telemetry import STALE_SECONDS, TelemetryReader


def node(random, **changes):
    """Four GPUs at their power cap, two fans that turn and a header with none, all noisy."""

    def about(value):
        return value * random.uniform(0.95, 1.05)

    sample = {f"fan{index}": {"rpm": about(rpm)} for index, rpm in enumerate((9000, 6000, 0))}
    sample["cpu"] = {"celsius": about(50), "critical_celsius": 100}
    for index in range(4):
        steady = {"throttle": 0x4, "limit_watts": 700, "double_bit_errors": 2, "rpm": None}
        noisy = {"celsius": about(60 + 4 * index), "watts": about(660), "clock_mhz": about(1500)}
        sample[f"GPU {index}"] = steady | noisy
    return {part: readings | changes.get(part.replace(" ", ""), {}) for part, readings in sample.items()}


def anomalies(busy=True, samples=3, **changes):
    chart, random = TelemetryHistory(), Random(0)
    assert not any(chart.note(node(random), busy=True) for _ in range(100))
    found = [chart.note(node(random, **changes), busy) for _ in range(samples)][-1]
    return [(each.part, each.kind, each.severe) for each in found]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"fan1": {"rpm": 2500}}, ("fan1", "thermal", False)),
        ({"GPU0": {"celsius": 75}}, ("GPU 0", "thermal", False)),
        ({"GPU2": {"throttle": 0x24, "clock_mhz": 900}}, ("GPU 2", "thermal", False)),
        ({"GPU2": {"throttle": 0x80}}, ("GPU 2", "power", False)),
        ({"GPU2": {"throttle": 0x2, "clock_mhz": 900}}, ("GPU 2", "clock", False)),
        ({"GPU3": {"limit_watts": 500}}, ("GPU 3", "power", False)),
        ({"cpu": {"celsius": 99}}, ("cpu", "thermal", False)),
        ({"GPU1": {"double_bit_errors": 3}}, ("GPU 1", "memory", True)),
        ({"GPU1": {"remap_failed": 1}}, ("GPU 1", "memory", True)),
    ],
)
def test_each_fault_is_flagged_on_its_own_part_and_stays_flagged(changes, expected):
    assert anomalies(**changes) == anomalies(samples=250, **changes) == [expected]


def test_what_is_no_fault_is_not_flagged():
    assert not anomalies(samples=2, fan1={"rpm": 0}), "a blip"
    assert not anomalies(fan1={"rpm": None}, GPU0=dict.fromkeys(["celsius", "watts", "throttle", "double_bit_errors"]))
    assert not anomalies(busy=False, fan1={"rpm": 0}, GPU0={"throttle": 0x1, "clock_mhz": 210}), "a spare"
    assert not anomalies(fan0={"rpm": 4500}, fan1={"rpm": 3000}), "the controller slows them all"
    assert not anomalies(fan1={"rpm": 2000}, cpu={"celsius": 35}), "one zone has cooled"


def test_a_node_is_held_against_peers_of_its_own_make():
    random = Random(0)
    nodes = {name: node(random) for name in "abcd"}
    nodes["dead fan"] = node(random, fan0={"rpm": 0})
    nodes["capped"] = node(random, **{f"GPU{index}": {"limit_watts": 500} for index in range(4)})
    nodes["another make"] = {"fan0": {"rpm": 0}}
    found = against_peers({name: summarise(sample, []) for name, sample in nodes.items()})
    assert [(name, anomaly.kind) for name, anomaly in found] == [("dead fan", "thermal"), ("capped", "power")]


def test_nvml_is_asked_by_uuid_and_what_it_lacks_is_unknown(monkeypatch):
    """The real bindings run, over a fake of the C library."""
    watts = {b"GPU-a": 300_000, b"GPU-b": 650_500}
    parents, asked = {b"MIG-m": b"GPU-a"}, []

    def function(name):
        def call(*arguments):
            if name == "nvmlDeviceGetHandleByUUID":
                asked.append(arguments[0].value)
                return 0 if asked[-1] in watts | parents else pynvml.NVML_ERROR_NOT_FOUND
            if name == "nvmlDeviceGetDeviceHandleFromMigDeviceHandle":
                asked.append(parents[asked[-1]])
                return 0
            if asked[-1] in parents or "Fan" in name or "EventReasons" in name or name.endswith("TemperatureV"):
                return pynvml.NVML_ERROR_NOT_SUPPORTED
            arguments[-1]._obj.value = watts[asked[-1]] if "Power" in name else 4
            return 0

        return call

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", function)
    first, second, gone = read_nvml(["GPU-b", "GPU-a", "GPU-c"]).values()
    assert (first["watts"], second["watts"], first["throttle"], first["celsius"]) == (650.5, 300, 4, 4)
    assert [name for name, value in first.items() if value is None] == ["fan_percent", "rpm"]
    assert set(gone.values()) == {None}
    assert read_nvml(["GPU-m"]) == {"GPU 0": second}, "a MIG instance reads the sensors of its GPU"
    monkeypatch.setitem(sys.modules, "pynvml", SimpleNamespace())
    assert read_nvml(["GPU-a"]) == {"GPU 0": gone}


def test_hwmon_is_read_and_a_read_that_hangs_holds_nobody_up(tmp_path, monkeypatch):
    monkeypatch.setenv("PHALANX_HWMON", str(tmp_path))
    monkeypatch.setenv("PHALANX_SENSOR_SECONDS", "0.01")
    (chip := tmp_path / "hwmon0").mkdir()
    files = {"name": "nct", "fan1_input": "4200\n", "fan2_input": "", "temp1_input": "45500", "temp2_input": "-128000"}
    for name, text in files.items():
        (chip / name).write_text(text)
    sample = read_hwmon()
    assert [next(iter(readings.values())) for readings in sample.values()] == [4200, None, 45.5, None]

    telemetry_reader, deadline = TelemetryReader([]), time.monotonic() + 60
    while not telemetry_reader.read(True, now=0):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert telemetry_reader.sample == sample
    os.mkfifo(chip / "fan3_input")
    with (chip / "fan3_input").open("w"):  # Returns once the reader is caught in it.
        assert telemetry_reader.read(True, now=0).rpm.most == 4200
        assert telemetry_reader.read(True, now=STALE_SECONDS) is None
        telemetry_reader.close()

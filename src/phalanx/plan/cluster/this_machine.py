"""Describes the machine that this process runs on: as `phalanx doctor` measured it, or else as its name suggests.

It also says how much of the host's memory a run's snapshots may take.
"""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from phalanx.errors import InputError
from phalanx.plan.cluster.hardware import Hardware, Link, load_hardware

SNAPSHOT_MEMORY_SHARE = 0.5

_BUILT_IN_BY_DEVICE_NAME = {
    r"\bA100-SXM": "a100-80gb",
    r"\bH100\b(?! PCIe| NVL)": "h100-sxm",
    r"\bH200\b(?! NVL)": "h200",
    r"\bB200\b": "b200",
    r"\bMI300X\b": "mi300x",
    r"\bMax 1550\b": "max-1550",
}
_TYPICAL_CORE = Hardware(
    name="cpu",
    on_cpu=True,
    memory_bytes=1,
    bf16_flops=10e9,
    fp32_flops=60e9,
    memory_bandwidth=10e9,
    op_seconds=5e-6,
    node_link=Link(bandwidth=1e9, latency=1e-4),
)
_TYPICAL_CARD = Hardware(
    name="gpu",
    memory_bytes=24 * 2**30,
    bf16_flops=200e12,
    fp32_flops=30e12,
    memory_bandwidth=1e12,
    node_link=Link(bandwidth=20e9, latency=5e-6),
    rail_link=Link(bandwidth=3e9, latency=2e-5),
)


def local_hardware(kind: str, count: int | None, name: str | None, memory_bytes: int | None) -> Hardware:
    """Describes this machine, by the file that `phalanx doctor` measured or else by a guess.

    A home folder may be shared by unlike nodes, so the measured file serves only where the device matches it.
    """
    guess = guess_hardware(kind, count, name, memory_bytes)
    with suppress(InputError):
        local = load_hardware("local")
        is_same_size = abs(local.memory_bytes / guess.memory_bytes - 1) < 0.02
        if local.on_cpu == guess.on_cpu and (local.on_cpu or is_same_size):
            return replace(
                local,
                memory_bytes=guess.memory_bytes,
                host_memory_bytes=guess.host_memory_bytes,
                devices_per_node=guess.devices_per_node,
            )
    return guess


def hardware_without_torch(device: str) -> Hardware:
    """Returns what a run with this `train.device` would find here, as far as `doctor`'s file or NVIDIA's own tool can
    tell.
    """
    if device != "cpu":
        with suppress(InputError):
            local = load_hardware("local")
            if not local.on_cpu:
                return local
        if cards := _nvidia_cards():
            name, memory_bytes = cards[0]
            return guess_hardware("cuda", len(cards), name, memory_bytes)
        if device != "auto":
            raise InputError(f"train.device is {device}, and no such device is known here. Name one with --hardware.")
    return local_hardware("cpu", None, None, None)


def guess_hardware(kind: str, count: int | None, name: str | None, memory_bytes: int | None) -> Hardware:
    """Describes this machine without measuring it.

    Memory and device counts are read. Rates are a built-in machine's, or those of a typical core or PCIe card.
    """
    host = host_memory_bytes()
    if kind == "cpu":
        return replace(_TYPICAL_CORE, memory_bytes=host, host_memory_bytes=host, devices_per_node=cores())
    known = next((known for pattern, known in _BUILT_IN_BY_DEVICE_NAME.items() if re.search(pattern, name or "")), None)
    like = load_hardware(known) if known else _TYPICAL_CARD
    return replace(
        like,
        name=name or like.name,
        memory_bytes=memory_bytes or like.memory_bytes,
        host_memory_bytes=host,
        devices_per_node=count or like.devices_per_node,
    )


def host_memory_bytes() -> int:
    """Returns the machine's memory, or its cgroup's limit if that is less."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def snapshot_room(host_bytes: int, on_cpu: bool, copies: int) -> int:
    """Returns what `copies` snapshots may take together of this much memory.

    Beside a device the checkpoint saver keeps a pinned copy of its own, which comes out of the same share. On a CPU the
    share is half as large, since the ranks compute and save there too.
    """
    share = SNAPSHOT_MEMORY_SHARE / 2 if on_cpu else SNAPSHOT_MEMORY_SHARE * copies / (copies + 1)
    return int(host_bytes * share)


def snapshot_copies(has_peers: bool) -> int:
    """Returns the number of snapshots in a rank's memory: two generations of its own state and, with peers, two of the
    state that it keeps for a rank on another node.
    """
    return 4 if has_peers else 2


def cores() -> int:
    """Returns the cores that this process may run on, or its cgroup's quota if that is less."""
    allowed = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(allowed, -(-quota // period))
    return allowed


def _nvidia_cards() -> list[tuple[str, int]]:
    """Returns the name and the memory of each visible card."""
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    cards = []
    try:
        for line in subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines():
            name, mebibytes = line.rsplit(",", 1)
            cards.append((name, int(mebibytes) * 2**20))
    except (OSError, ValueError, subprocess.SubprocessError):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return cards
    # A negative index is the usual way to hide all cards.
    return cards[: len([entry for entry in visible.split(",") if entry and not entry.startswith("-")])]

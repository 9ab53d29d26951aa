"""A rank is bound to the cores next to its GPU, unless that would crowd it."""

import os
from types import SimpleNamespace

import pytest
import torch
from support.ranks import run_ranks

from phalanx.distributed import device

FIRST, SECOND = set(range(48)), set(range(48, 96))
TWO_SOCKETS = [FIRST] * 4 + [SECOND] * 4


@pytest.mark.parametrize(
    ("allowed", "near", "expected"),
    [
        (FIRST | SECOND, TWO_SOCKETS, SECOND),
        (FIRST, TWO_SOCKETS, FIRST),
        (set(range(52)), TWO_SOCKETS, set(range(52))),
        (set(range(40, 56)), TWO_SOCKETS, set(range(48, 56))),
        (FIRST, [set()] * 8, FIRST),
    ],
)
def test_the_last_gpus_cores(allowed, near, expected):
    assert device.choose_cores(allowed, near, 7) == expected


def test_each_process_is_bound_as_sysfs_says(tmp_path, monkeypatch):
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        pytest.skip("it needs two cores")
    halves = [set(cores[: len(cores) // 2]), set(cores[len(cores) // 2 :])]
    for address, half in zip(("0000:1a:00.0", "0000:9b:00.0"), halves, strict=True):
        (tmp_path / address).mkdir()
        (tmp_path / address / "local_cpus").write_text(f"00000000,{sum(1 << core for core in half):08x}\n")
    gpus = [SimpleNamespace(pci_domain_id=0, pci_bus_id=bus, pci_device_id=0) for bus in (0x1A, 0x9B)]
    monkeypatch.setattr(device, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)

    def work(rank):
        device.bind_to_gpu(rank)
        return os.sched_getaffinity(0)

    assert run_ranks(2, work) == halves

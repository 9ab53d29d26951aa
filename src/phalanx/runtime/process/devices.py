"""Finds which accelerators this node has, without opening one in the launcher."""

import uuid
from dataclasses import dataclass
from importlib import import_module, metadata
from itertools import cycle, islice

from phalanx.errors import InputError
from phalanx.runtime.process.fork_server import ForkServer
from phalanx.runtime.process.gpu_sharing import shares_gpus
from phalanx.runtime.process.launch import launch
from phalanx.runtime.process.pytorch_version import check_pytorch_version
from phalanx.runtime.process.rank import RankContext

ACCELERATORS = ("cuda", "xpu")


@dataclass(frozen=True)
class Devices:
    """The devices of one type on this node."""

    type: str
    count: int | None = None
    """Holds the number of devices: 0 if the wanted type is absent, and None on a CPU, which takes any number of
    ranks."""
    name: str | None = None
    memory_bytes: int | None = None
    uuids: tuple[str, ...] = ()
    """Holds the devices' ids, as NVML spells a whole GPU's. It knows a MIG instance by the same digits after `MIG-`."""
    shared: bool = False
    """Says whether the user lets several ranks run on one device."""

    @property
    def most_ranks(self) -> int | None:
        """Returns how many ranks this node takes, or None if it takes as many as the layout has."""
        return None if self.shared else self.count

    def identity(self) -> str:
        """Names this machine's hardware. Devices that have no ids are taken for new ones at each start."""
        return min(self.uuids, default=uuid.uuid4().hex)

    def uuids_by_rank(self, ranks: int) -> tuple[str, ...]:
        return tuple(islice(cycle(self.uuids), ranks))


def find_devices(wanted: str, server: ForkServer | None = None) -> Devices:
    """Finds this node's devices.

    `wanted` is a device type or `auto`. With a server, a throwaway child of it looks; without, this process does.
    """
    check_pytorch_version(metadata.version("torch"))
    if wanted == "cpu":
        return Devices("cpu")
    if server is None:
        return query_devices(wanted)
    return launch(1, f"{__name__}:query_devices", wanted, threads=1, server=server)[0]


def query_devices(wanted: str, rank_context: RankContext | None = None) -> Devices:
    """Asks PyTorch, which opens the device. So it is only ever called in a rank's process."""
    torch = import_module("torch")
    kinds = ACCELERATORS if wanted == "auto" else [wanted]
    for kind in kinds:
        backend = getattr(torch, kind)
        if backend.is_available():
            first = backend.get_device_properties(0)
            count = backend.device_count()
            uuids: tuple[str, ...] = ()
            if kind == "cuda" and not torch.version.hip:
                uuids = tuple(f"GPU-{backend.get_device_properties(index).uuid}" for index in range(count))
            return Devices(kind, count, first.name, first.total_memory, uuids, shares_gpus())
    return Devices("cpu") if wanted == "auto" else Devices(wanted, 0)


def refuse_sharing_without_a_gpu(devices: Devices) -> None:
    if shares_gpus() and not devices.count:
        raise InputError(
            "--share-gpu (or PHALANX_SHARE_GPU) asks that ranks share a GPU, and this run would use none. Check "
            "train.device, or leave it out: a CPU takes any number of ranks."
        )

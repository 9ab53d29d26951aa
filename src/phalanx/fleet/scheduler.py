"""What a scheduler's environment says of this node and its job."""

from dataclasses import dataclass

from phalanx.spec.run import RunFile


@dataclass(frozen=True)
class Allocation:
    nodes: int
    name: str
    hosts: list[str]
    """Nodes of the job, the first one first. This node listens on the network that leads to them."""
    port: int
    job: str | None


def read_allocation() -> Allocation | None:
    return None


def fit_to_allocation(run: RunFile, allocation: Allocation | None) -> RunFile:
    return run

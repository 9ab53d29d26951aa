"""Reads what the environment of Slurm or Kubernetes says of this node and its job, and fits the run file to that."""

import os
import re
import socket
from dataclasses import dataclass, field

from phalanx.errors import InputError
from phalanx.runtime.schedulers.slurm import SlurmStep, allocated_nodes, read_step, whole_number
from phalanx.runtime.schedulers.torchrun import copied_from_slurm, has_rank_and_world_size, under_torchrun
from phalanx.spec.config.run import MAX_RANKS, ClusterSettings, RunFile


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """The nodes that a scheduler has given to the job."""

    source: str
    """Names where the allocation was read from, for messages."""
    nodes: int
    name: str = ""
    hosts: list[str] = field(default_factory=list)
    """Lists nodes of the job, the first one first. This node listens on the network that leads to them."""
    port: int = 0
    job: str | None = None
    fewest_nodes: int | None = None
    """Holds the fewest nodes of an elastic job, and is None for any other."""
    ranks_per_node: int | None = None
    unstarted_nodes: int = 0
    """Counts the nodes that the job holds too, but that run no `phalanx train`."""


def read_allocation() -> Allocation | None:
    """Returns None if no scheduler has started this command."""
    if step := _step_in_charge():
        hosts, job = step.hosts + step.launched_from, step.job if step.nodes > 1 else None
        return Allocation(source="Slurm", nodes=step.nodes, name=step.name, hosts=hosts, port=step.port, job=job)
    if _has_pod_variables():
        return _read_pods()
    if nodes := allocated_nodes():
        name = os.environ.get("SLURMD_NODENAME", "")
        return Allocation(source="Slurm", nodes=1, name=name, unstarted_nodes=nodes - 1)
    return None


def in_pod() -> bool:
    """Returns whether this is a Kubernetes pod. One that fails is replaced under its old name, perhaps on another
    machine.
    """
    return _has_pod_variables() and not _step_in_charge()


def step_of_ranks() -> SlurmStep | None:
    """Returns the Slurm step, if it has several tasks on a node. Each task is then one rank."""
    step = None if under_torchrun() else _step_in_charge()
    return step if step and step.tasks > step.nodes else None


def fit_to_allocation(run: RunFile, allocation: Allocation | None) -> RunFile:
    """Fills in what `cluster` leaves unset, and refuses what it sets against the allocation."""
    cluster = run.cluster
    try:
        # With a rendezvous, a command that was started alone is one of several that the user joins by hand.
        if allocation and not (allocation.nodes == 1 and cluster.rendezvous and cluster.nodes + cluster.spares > 1):
            cluster = cluster.model_copy(update=_node_counts(cluster, allocation) | _rank_count(cluster, allocation))
        if (cluster.min_nodes or 0) > cluster.nodes:
            raise InputError(
                f"cluster.min_nodes ({cluster.min_nodes}) is above cluster.nodes ({cluster.nodes}). Lower it."
            )
    except InputError as error:
        raise InputError(f"{run.origin}: {error}") from None
    return run.model_copy(update={"cluster": cluster})


def _node_counts(cluster: ClusterSettings, allocation: Allocation) -> dict[str, int]:
    given, spares, is_set = allocation.nodes, cluster.spares, "nodes" in cluster.model_fields_set
    if allocation.unstarted_nodes and not (is_set and cluster.nodes + spares == 1):
        raise InputError(
            f"the Slurm job has {allocation.unstarted_nodes + 1} nodes, and this command runs on only one. Start it "
            "with `srun --ntasks-per-node=1`, as `phalanx sbatch` does, or set cluster.nodes=1 to use this node alone."
        )
    noun = "node" if given == 1 else "nodes"
    has = f"the job has {given} {noun} by {allocation.source}"
    if spares >= given:
        raise InputError(f"cluster.spares is {spares}, but {has}, which leaves none to train. Ask for more nodes.")
    if is_set and cluster.nodes + spares != given:
        as_spares = f", set cluster.spares={given - cluster.nodes}" if cluster.nodes <= given else ""
        raise InputError(
            f"cluster.nodes is {cluster.nodes} and cluster.spares is {spares}, but {has}. "
            f"Ask for {cluster.nodes + spares}{as_spares}, or remove cluster.nodes to use what is there."
        )
    counts = {"nodes": given - spares}
    if cluster.min_nodes is None and allocation.fewest_nodes:
        counts["min_nodes"] = min(allocation.fewest_nodes, given - spares)
    return counts


def _rank_count(cluster: ClusterSettings, allocation: Allocation) -> dict[str, int]:
    if allocation.ranks_per_node is None:
        return {}
    if cluster.ranks_per_node not in ("auto", allocation.ranks_per_node):
        raise InputError(
            f"cluster.ranks_per_node is {cluster.ranks_per_node}, but PET_NPROC_PER_NODE is "
            f"{allocation.ranks_per_node}. Set one of them to auto."
        )
    return {"ranks_per_node": allocation.ranks_per_node}


def _has_pod_variables() -> bool:
    return (has_rank_and_world_size() and not copied_from_slurm()) or "PET_NNODES" in os.environ


def _step_in_charge() -> SlurmStep | None:
    """Returns the Slurm step, if it is what describes this job. Other launchers' variables come before Slurm's, unless
    a script has merely copied those from these.
    """
    step = read_step()
    return step if step and (not _has_pod_variables() or os.environ.get("WORLD_SIZE") == str(step.tasks)) else None


def _read_pods() -> Allocation:
    """Reads the allocation from a pod's variables. PET_NNODES comes first, since later releases of the Training
    Operator count ranks in WORLD_SIZE.
    """
    source = "PET_NNODES" if "PET_NNODES" in os.environ else "WORLD_SIZE"
    elastic = re.fullmatch("([0-9]{1,9}):([0-9]{1,9})", os.environ[source])
    if elastic:
        fewest, nodes = int(elastic[1]), int(elastic[2])
    else:
        fewest = nodes = whole_number(source)
    if not 1 <= fewest <= nodes <= MAX_RANKS:
        raise InputError(f"{source} is {os.environ[source]}. It must count from 1 to {MAX_RANKS} nodes.")
    name = socket.gethostname()
    variable = next((each for each in ("PET_NODE_RANK", "RANK", "JOB_COMPLETION_INDEX") if each in os.environ), None)
    if variable:
        node_rank = whole_number(variable)
        if node_rank >= nodes:
            raise InputError(
                f"{variable} is {node_rank}. It numbers nodes from 0, and {source} says there are {nodes}."
            )
        name += f"-{node_rank}"  # Pods on the host's network share its name.
    ranks = None
    if os.environ.get("PET_NPROC_PER_NODE", "auto").lower() not in ("auto", "gpu", "xpu", "cpu"):
        ranks = whole_number("PET_NPROC_PER_NODE")
        if not 1 <= ranks <= MAX_RANKS:
            raise InputError(f"PET_NPROC_PER_NODE is {ranks}. It must be auto, or from 1 to {MAX_RANKS}.")
    host, port = _master(source) if nodes > 1 else (name, 0)
    return Allocation(
        source=source,
        nodes=nodes,
        name=name,
        hosts=[host],
        port=port,
        fewest_nodes=fewest if fewest < nodes else None,
        ranks_per_node=ranks,
    )


def _master(source: str) -> tuple[str, int]:
    variables = os.environ
    endpoints = [f"{variables.get(f'{p}MASTER_ADDR', '')}:{variables.get(f'{p}MASTER_PORT', 0)}" for p in ("PET_", "")]
    elastic = variables.get("PET_RDZV_ENDPOINT", "")
    for endpoint in (*endpoints, elastic, f"{elastic}:0"):
        found = re.fullmatch(r"(\S+):([0-9]{1,5})", endpoint)
        if found and int(found[2]) < 2**16:
            return found[1], int(found[2])
    raise InputError(
        f"{source} says that the job has several nodes, so MASTER_ADDR and MASTER_PORT, or their PET_ forms, must name "
        f"a host and a port. Set them, or unset {source}."
    )

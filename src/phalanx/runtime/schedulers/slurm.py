"""Reads Slurm's variables without calling Slurm: a container may have none of its commands."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from phalanx.errors import InputError
from phalanx.runtime.rendezvous.wire import is_loopback

FIRST_PORT, PORTS = 20_000, 9_000
"""These ports lie below torchrun's ports, and below those that Linux hands out by itself."""
FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""From here on, ids mark the batch script, an interactive shell and the like."""
HOSTS_TRIED = 4
"""At most this many hosts are tried. Each name that does not resolve may cost a timeout."""

_RANGE = r"[0-9]+(?:-[0-9]+)?"
_HOSTS = rf"(?:[^\[\],\s]|\[{_RANGE}(?:,{_RANGE})*\])+"


@dataclass(frozen=True)
class SlurmStep:
    """The tasks that one `srun` has started."""

    job: str
    nodes: int
    tasks: int
    hosts: list[str]
    """Holds the names of the step's first few nodes."""
    launched_from: list[str]
    """Holds the address of `srun`'s own node, if Slurm gives it."""
    port: int
    name: str
    """Holds this node's name."""


def whole_number(*names: str, default: int | None = None) -> int:
    """Returns the value of the first of these variables that is set."""
    name = next((name for name in names if os.environ.get(name)), names[0])
    text = os.environ.get(name, "").strip()
    if not text and default is not None:
        return default
    if not re.fullmatch("[0-9]{1,18}", text):
        found = f"is {text[:40]!r}" if text else "is not set"
        raise InputError(f"The environment variable {name} {found}. The job's launcher must set it to a whole number.")
    return int(text)


def allocated_nodes() -> int | None:
    """Returns how many nodes the Slurm job has, or None outside one."""
    return whole_number("SLURM_JOB_NUM_NODES", "SLURM_NNODES", default=1) if os.environ.get("SLURM_JOB_ID") else None


def read_step() -> SlurmStep | None:
    """Returns None unless `srun` has started this command."""
    allocated = allocated_nodes()
    if allocated is None or _in_lone_shell():
        return None
    nodes = max(1, whole_number("SLURM_STEP_NUM_NODES", default=allocated))
    tasks = whole_number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=nodes)
    node_rank = whole_number("SLURM_NODEID", "SLURM_PROCID")
    listed = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "")
    job, step = whole_number("SLURM_JOB_ID"), whole_number("SLURM_STEP_ID", default=0)
    return SlurmStep(
        job=str(job),
        nodes=nodes,
        tasks=tasks,
        hosts=list(islice(expand_hosts(listed), HOSTS_TRIED)),
        launched_from=os.environ.get("SLURM_LAUNCH_NODE_IPADDR", "").split(),
        port=FIRST_PORT + (job + 997 * step) % PORTS,
        name=os.environ.get("SLURMD_NODENAME") or f"{socket.gethostname()}-{node_rank}",
    )


def expand_hosts(compressed: str) -> Iterator[str]:
    """Yields a list such as `gpu[01-03,07],r[1-2]n[1-2]` name by name, in Slurm's order."""
    if not re.fullmatch(rf"{_HOSTS}(?:,{_HOSTS})*", compressed):
        raise InputError(f"Slurm's list of nodes, {compressed[:80]!r}, must be like gpu[01-03,07]. Start with srun.")
    for hosts in re.findall(_HOSTS, compressed):
        yield from _expand(hosts)


def rank_variables(step: SlurmStep) -> dict[str, str]:
    """Returns what torchrun would tell this task, were it one of its ranks."""
    counts = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    per_node, left_over = divmod(step.tasks, step.nodes)
    if left_over or len(set(re.sub(r"\(x[0-9]+\)", "", counts).split(","))) > 1:
        raise InputError(
            f"Slurm has spread {step.tasks} tasks unevenly over {step.nodes} nodes ({counts}). "
            "Give srun --ntasks-per-node=1, and Phalanx starts a rank for each GPU."
        )
    local_rank = whole_number("SLURM_LOCALID")
    # Not SLURM_PROCID itself: Slurm may place tasks round-robin, and layouts count on neighbours sharing one.
    node_rank = whole_number("SLURM_NODEID", default=whole_number("SLURM_PROCID") // per_node)
    return {
        "RANK": str(node_rank * per_node + local_rank),
        "WORLD_SIZE": str(step.tasks),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(per_node),
        "MASTER_ADDR": os.environ.get("MASTER_ADDR") or _first_node(step),
        "MASTER_PORT": os.environ.get("MASTER_PORT") or str(step.port),
    }


def binds_gpus_to_tasks() -> bool:
    """Returns whether a task that sees one GPU, as device 0, has it to itself.

    Each of srun's options for binding reaches the task as SLURMD_TRES_BIND, such as `gres/gpu:per_task:1`. The other
    variables are set only where the option was given to sbatch or salloc.
    """
    bindings = (os.environ.get(name) for name in ("SLURMD_TRES_BIND", "SLURM_TRES_BIND", "SLURM_GPU_BIND"))
    if binding := next(filter(None, bindings), None):
        shared = re.search(r"\bsingle:([0-9]+)", binding)
        return "none" not in binding and (not shared or int(shared[1]) == 1)
    return bool(os.environ.get("SLURM_GPUS_PER_TASK")) or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")


def _in_lone_shell() -> bool:
    """Returns whether this process was started alone, and not as one of a step's tasks. A batch script, `salloc` and
    `srun --pty bash` are told of the whole job, yet run a command just once.
    """
    if "SLURM_PROCID" not in os.environ or whole_number("SLURM_STEP_ID", default=0) >= FIRST_SPECIAL_STEP:
        return True
    if "SLURM_PTY_PORT" in os.environ:
        return os.environ.get("SLURM_TASK_PID") != str(os.getpid())
    return _in_batch_job() and "SLURM_STEP_ID" not in os.environ


def _in_batch_job() -> bool:
    return os.environ.get("ENVIRONMENT") == "BATCH"


def _expand(hosts: str) -> Iterator[str]:
    before, bracket, rest = hosts.partition("[")
    if not bracket:
        yield hosts
        return
    ranges, _, after = rest.partition("]")
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        for number in range(int(first), int(last or first) + 1):
            yield from (f"{before}{number:0{len(first)}}{tail}" for tail in _expand(after))


def _first_node(step: SlurmStep) -> str:
    if step.nodes == 1:
        return "127.0.0.1"
    with suppress(OSError, UnicodeError):
        socket.getaddrinfo(step.hosts[0], None)
        return step.hosts[0]
    # A batch script runs on the job's first node. From a login node, srun's address would be of no use.
    for address in step.launched_from:
        if is_loopback(address) or (_in_batch_job() and step.nodes == allocated_nodes()):
            return address
    raise InputError(f"The name of the first node, {step.hosts[0]}, does not resolve. Set MASTER_ADDR to its address.")

"""Tells from the environment whether torchrun, or a launcher like it, has started this process as one rank of many."""

import os

from phalanx.errors import InputError
from phalanx.spec.config.run import RunFile

_PROCESSES_ON_THIS_NODE = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
"""In these variables torchrun, DeepSpeed, Open MPI and MPICH count a node's processes."""


def has_rank_and_world_size() -> bool:
    """Returns whether `RANK` and `WORLD_SIZE` are set.

    Alone, these two may number ranks or whole nodes: Kubeflow's Training Operator numbers pods with them.
    """
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def under_torchrun() -> bool:
    """Returns whether torchrun, or a launcher that works like it, has made this process one rank."""
    return has_rank_and_world_size() and "LOCAL_RANK" in os.environ and not copied_from_slurm()


def copied_from_slurm() -> bool:
    """Returns whether `WORLD_SIZE` and its companions only repeat Slurm's variables, and so say nothing of their own.

    enroot's PyTorch hook copies them into every container, as many job scripts do by hand. A rank's own number plays
    no part here, since all processes of a job must come to the same answer.
    """
    variables, size = os.environ, os.environ.get("WORLD_SIZE")
    if "TORCHELASTIC_RUN_ID" in variables or any(variables.get(name, "1") != "1" for name in _PROCESSES_ON_THIS_NODE):
        return False
    if not size or size not in (variables.get("SLURM_NTASKS"), variables.get("SLURM_STEP_NUM_TASKS")):
        return False
    if "SLURM_PROCID" in variables and ("SLURM_STEP_ID" in variables or variables.get("ENVIRONMENT") != "BATCH"):
        return True
    # Without srun, a script may have started a process for each task by itself. The hook acts only in images that set
    # PYTORCH_VERSION.
    return size == "1" or "PYTORCH_VERSION" in variables


def refuse_other_ranks_per_node(run: RunFile, started: int) -> None:
    """Refuses a `cluster.ranks_per_node` that contradicts the launcher. A run may leave some of a node's GPUs idle, but
    it must use every rank that torchrun has `started` there.
    """
    if run.cluster.ranks_per_node not in ("auto", started):
        raise InputError(
            f"{run.origin}: cluster.ranks_per_node is {run.cluster.ranks_per_node}, but the launcher has {started} on "
            "each node. Set cluster.ranks_per_node=auto."
        )

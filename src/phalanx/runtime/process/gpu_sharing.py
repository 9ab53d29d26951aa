"""Lets several ranks run on one GPU, so that a single card can run every axis on real NCCL.

The ranks take turns on the card and talk through sockets. That shows whether a layout is right, and not how fast it is.
"""

import os
import socket

from phalanx.errors import InputError

VARIABLE = "PHALANX_SHARE_GPU"
_ANSWERS = {"": False, "0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


def shares_gpus() -> bool:
    value = os.environ.get(VARIABLE, "")
    answer = _ANSWERS.get(value.strip().lower())
    if answer is None:
        raise InputError(f"{VARIABLE} is {value!r}. Set it to 1 to let ranks share a GPU, or to 0.")
    return answer


def share_gpus() -> None:
    """Lets the ranks share GPUs. It must be called before their fork server starts, since they inherit it from that."""
    os.environ[VARIABLE] = "1"


def nccl_environment(rank: int) -> dict[str, str]:
    """Returns the variables with which several ranks can share one GPU.

    NCCL refuses two ranks of one host on one GPU, so each rank poses as a host of its own.
    """
    defaults = {
        "NCCL_IB_DISABLE": "1",
        "NCCL_NET_GDR_LEVEL": "LOC",
        "NCCL_NVLS_ENABLE": "0",
        # Every rank's kernels must fit on the card at once, or one would spin while its peer cannot start.
        "NCCL_MAX_CTAS": "2",
    }
    if os.environ.get("GLOO_SOCKET_IFNAME") == "lo":  # The launcher sets this when all the ranks are on one machine.
        defaults["NCCL_SOCKET_IFNAME"] = "lo"
    chosen = {name: os.environ.get(name) or value for name, value in defaults.items()}
    return chosen | {"NCCL_HOSTID": f"{socket.gethostname()}-rank-{rank}"}

"""How the exception that ended a rank is classified. `tests/plan/test_out_of_memory.py` has the failed allocations."""

import errno

import pytest
import torch
import torch.distributed as dist

from phalanx.runtime.process.failures import PeerUnreachable, failure_of


def wrapped(error):
    outer = RuntimeError("Stage 1 failed to run forward")
    outer.__cause__ = error
    return outer


@pytest.mark.parametrize(
    ("error", "kind", "in_nccl"),
    [
        (dist.DistNetworkError("any words"), "lost peer", False),
        (dist.DistStoreError("any words"), "lost peer", False),
        (PeerUnreachable("any words"), "lost peer", False),
        (RuntimeError("[pair.cc:534] Connection closed by peer [127.0.0.1]:1"), "lost peer", False),
        (dist.DistBackendError("NCCL error\nncclRemoteError: A call failed"), "lost peer", False),
        (dist.DistBackendError("NCCL error\nncclSystemError: A call failed"), "error", True),
        (dist.DistBackendError("ncclUnhandledCudaError\nCuda failure 'uncorrectable ECC error'"), "error", False),
        (torch.OutOfMemoryError("any words"), "device memory", False),
        (OSError(errno.ENOMEM, "any words"), "host memory", False),
        (ValueError("A record says DistBackendError: connection closed by peer"), "error", False),
    ],
)
def test_an_error_is_known_by_its_type_inside_whatever_wraps_it(error, kind, in_nccl):
    for raised in (error, wrapped(error)):
        failure = failure_of(0, raised)
        assert (failure.kind, failure.in_nccl) == (kind, in_nccl)

"""Imported by the fork server on a CPU node, so that no rank pays for the compiler's start-up."""

from contextlib import suppress

import torch._inductor.compile_fx  # noqa: F401
from torch._inductor import codecache, cpu_vec_isa
from torch._inductor.exc import InvalidCxxCompiler

with suppress(InvalidCxxCompiler):  # The ranks say so themselves.
    # Both remember their answers: a hash of PyTorch's source, and the vector instructions that compile here.
    codecache.torch_key()
    cpu_vec_isa.pick_vec_isa()

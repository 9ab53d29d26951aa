"""Imported by the fork server on a CPU node, so that no rank pays for the compiler's start-up."""

import torch._inductor.compile_fx  # noqa: F401

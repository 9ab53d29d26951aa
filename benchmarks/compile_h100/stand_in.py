"""Tells PyTorch's compiler and Triton that an H100 is present, and stops each kernel just before it would be loaded.

This replaces private parts of both, so it may need mending for a new release.
"""

from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch._inductor.config
import torch.nn.functional as F
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes import joint_graph
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import fake_tensor
from triton.backends.compiler import GPUTarget

DEVICE = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65_536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    shared_memory_per_block=49_152,
    shared_memory_per_block_optin=232_448,
    shared_memory_per_multiprocessor=233_472,
    clock_rate=1_980_000,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)


class Kernel(NamedTuple):
    name: str
    configurations: int
    """Counts the kernel's configurations. Among several, the fastest is chosen on the device."""
    shared_bytes: int
    adds_atomically: bool


class _Compiled(BaseException):
    """Leaves the compiler before it runs what it made. Dynamo would wrap an ordinary exception."""


_kernels: list[Kernel] = []


def versions():
    return f"PyTorch {torch.__version__}, Triton {triton.__version__}, for sm_{H100.major}{H100.minor}"


def fake_tensors():
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)


def kernels_of(function, *inputs):
    """Returns the Triton kernels of the function's forward and backward passes, each compiled to machine code."""

    def backend(graph, example_inputs):
        compile_fx(graph, example_inputs)
        raise _Compiled

    _kernels.clear()
    torch.compiler.reset()
    try:
        torch.compile(function, backend=backend, dynamic=False, fullgraph=True)(*inputs)
    except _Compiled:
        return list(_kernels)
    raise RuntimeError("The function was not compiled.")


def install():
    with fake_tensors():  # Its first use looks for real devices, which must happen before one is claimed.
        pass
    _describe_the_device()
    fake_tensor.init_gpu_context = _nothing
    fake_tensor.FakeTensorMode.avoid_device_init = property(lambda _: True)
    triton_helpers.set_driver_to_gpu = _nothing
    CachingAutotuner.precompile = _compile_without_loading
    F.scaled_dot_product_attention = _flash_attention

    # These passes make tensors on the device, or time kernels there.
    joint_graph.lazy_init = _nothing
    inductor, autograd = torch._inductor.config, torch._functorch.config
    inductor.shape_padding = inductor.joint_graph_constant_folding = inductor.use_static_cuda_launcher = False
    # Every kernel must pass through this process, the backward pass's too, and no cache may answer for it.
    inductor.compile_threads = 1
    inductor.fx_graph_cache = autograd.enable_autograd_cache = False
    autograd.force_non_lazy_backward_lowering = True


def _describe_the_device():
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": H100,
        "get_device_capability": (H100.major, H100.minor),
        "get_device_name": H100.name,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_rng_state": torch.zeros(1),
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
        **dict.fromkeys(("_lazy_init", "set_rng_state", "synchronize")),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _always(answer))
    for name in ("get_device_properties", "current_device", "is_bf16_supported", "device_count", "synchronize"):
        setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    torch.accelerator.is_available, torch.accelerator.current_accelerator = _always(False), _always(None)
    properties = {
        "max_shared_mem": H100.shared_memory_per_block_optin,
        "multiprocessor_count": H100.multi_processor_count,
        "mem_clock_rate": H100.memory_clock_rate,
        "mem_bus_width": H100.memory_bus_width,
    }
    driver = SimpleNamespace(
        get_current_target=_always(GPUTarget("cuda", 10 * H100.major + H100.minor, H100.warp_size)),
        get_current_device=_always(0),
        utils=SimpleNamespace(get_device_properties=_always(properties)),
    )
    triton.runtime.driver.set_active(driver)


def _compile_without_loading(autotuner, *args, **kwargs):
    compiled = autotuner._precompile_config(autotuner.configs[0]).kernel
    name, source = autotuner.inductor_meta.get("kernel_name", ""), autotuner.fn.src
    _kernels.append(Kernel(name, len(autotuner.configs), compiled.metadata.shared, "atomic_add" in source))


def _flash_attention(query, key, value, is_causal, enable_gqa, scale):
    """Calls a fused attention kernel directly. PyTorch asks the device which kernel to take. These are the ones that it
    takes in deterministic mode.
    """
    if query.dtype == torch.float32:
        efficient = torch.ops.aten._scaled_dot_product_efficient_attention
        return efficient(query, key, value, None, True, is_causal=is_causal, scale=scale)[0]
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, is_causal=is_causal, scale=scale)[0]


def _always(answer):
    return lambda *args, **kwargs: answer


_nothing = _always(None)

"""Gives `torch.cuda` the bindings that a CPU build lacks, mostly by way of those of `torch.accelerator`."""

import ctypes
import os
import threading
import uuid
from concurrent.futures import Future
from functools import wraps
from types import SimpleNamespace

import torch

from . import findings

_C = torch._C
CUDA = int(_C._autograd.DeviceType.CUDA.value)
SUCCESS = 0

_library = None


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        self = super().__new__(cls, "cuda")
        # `torch.Event.elapsed_time` takes no subclass, so a plain event keeps the time.
        self._timer = torch.Event("cuda", enable_timing=True) if enable_timing else None
        return self

    def record(self, stream=None):
        stream = stream or torch.cuda.current_stream()
        super().record(stream)
        if self._timer:
            self._timer.record(stream)

    def elapsed_time(self, end_event):
        if not (self._timer and end_event._timer):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        lucky_queries = _library.emulated_lucky_queries()
        milliseconds = self._timer.elapsed_time(end_event._timer)  # This queries both events.
        if _library.emulated_lucky_queries() > lucky_queries:
            findings.report("early read", "elapsed_time before any wait for its events")
        return milliseconds


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", _index(device)))

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        event = Event()
        event.record(stream)
        self.wait_event(event)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def __eq__(self, other):
        return isinstance(other, torch.Stream) and (self.stream_id, self.device) == (other.stream_id, other.device)

    def __hash__(self):
        return hash((self.stream_id, self.device))


def _index(device):
    return torch.cuda._get_device_index(device, optional=True)


def _exchange_device(index):
    return _C._accelerator_exchangeDevice(index) if index >= 0 else -1


def get_device_properties(device=None):
    index = _index(device)
    if not 0 <= index < torch.cuda.device_count():
        raise AssertionError("Invalid device id")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    card = visible.split(",")[index] if visible else str(index)
    return SimpleNamespace(
        name="NVIDIA H100 80GB HBM3",
        major=9,
        minor=0,
        total_memory=_C._accelerator_getMemoryInfo(index)[1],
        multi_processor_count=132,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        warp_size=32,
        pci_domain_id=0xFFFF,  # No real device has this address.
        pci_bus_id=index,
        pci_device_id=0,
        L2_cache_size=50 * 2**20,
        uuid=uuid.UUID(card.removeprefix("GPU-")) if card.startswith("GPU-") else uuid.UUID(int=int(card)),
    )


def _runtime(library):
    """Builds what `torch.cuda.cudart()` returns."""

    def register(pointer, size, flags):
        library.emulated_pin(ctypes.c_void_p(pointer), ctypes.c_size_t(size))
        return SUCCESS

    def unregister(pointer):
        library.emulated_unpin(ctypes.c_void_p(pointer))
        return SUCCESS

    return SimpleNamespace(
        cudaHostRegister=register,
        cudaHostUnregister=unregister,
        cudaMemGetInfo=_C._accelerator_getMemoryInfo,
        cudaError=SimpleNamespace(success=SUCCESS),
    )


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
def _listener(kind, text):
    findings.report(kind.decode(), text.decode())


def install(library):
    global _library
    _library = library
    library.emulated_start(_listener)
    bindings = {
        "_cuda_getDevice": _C._accelerator_getDeviceIndex,
        "_cuda_setDevice": _C._accelerator_setDeviceIndex,
        "_cuda_getCurrentStream": lambda index: (_C._accelerator_getStream(index).stream_id, index, CUDA),
        "_cuda_getDefaultStream": lambda index: (0, index, CUDA),
        "_cuda_setStream": lambda **identity: _C._accelerator_setStream(torch.Stream(**identity)),
        "_cuda_synchronize": lambda: _C._accelerator_synchronizeDevice(_C._accelerator_getDeviceIndex()),
        "_cuda_memoryStats": _C._accelerator_getDeviceStats,
        "_cuda_resetPeakMemoryStats": _C._accelerator_resetPeakStats,
        "_cuda_resetAccumulatedMemoryStats": _C._accelerator_resetAccumulatedStats,
        "_cuda_emptyCache": _C._accelerator_emptyCache,
    }
    vars(_C).update(bindings)
    replacements = {
        "_initialized": True,
        "_cudart": _runtime(library),
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),  # Dynamo refuses one function for both.
        "Event": Event,
        "Stream": Stream,
        "device_count": lambda: library.emulated_device_count(),
        "is_available": lambda: library.emulated_device_count() > 0,
        "get_device_properties": get_device_properties,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        # The device draws from the CPU's generator.
        "get_rng_state": lambda device="cuda": torch.get_rng_state(),
        "set_rng_state": lambda state, device="cuda": torch.set_rng_state(state),
        "manual_seed": lambda seed: torch.default_generator.manual_seed(seed),
        "manual_seed_all": lambda seed: torch.default_generator.manual_seed(seed),
    }
    vars(torch.cuda).update(replacements)
    torch.backends.cuda.is_built = lambda: True
    torch.library.impl("aten::addmm.dtype_out", "cuda", _addmm_with_out_dtype)
    torch.UntypedStorage.resize_ = _resize_storage
    torch.compile = _without_code_generation(torch.compile)
    threading.Thread.join = _inheriting_waits(threading.Thread.join, library)
    Future.result = _inheriting_waits(Future.result, library)


def _addmm_with_out_dtype(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    """Stands in for an overload of `addmm` that has a kernel on CUDA alone."""
    return torch.addmm(total.to(out_dtype), left.to(out_dtype), right.to(out_dtype), beta=beta, alpha=alpha, out=out)


def _resize_storage(storage, size):
    """Resizes a storage, which is how FSDP2 frees and allocates its gathered weights."""
    if storage.device.type != "cuda":
        return _C.StorageBase.resize_(storage, size)
    torch.ops.emulated_cuda.resize_storage(storage._cdata, size)
    return storage


def _without_code_generation(compile):
    """Wraps `torch.compile` to generate no code. Triton's kernels could not run here, so the forward and backward
    graphs are traced and then interpreted.
    """

    @wraps(compile)
    def trace(*args, backend="inductor", mode=None, options=None, **others):
        return compile(*args, backend="aot_eager" if backend == "inductor" else backend, **others)

    return trace


def _inheriting_waits(join, library):
    """Wraps a join, so that whoever waits for a thread has also waited for whatever that thread saw
    the device finish.
    """

    @wraps(join)
    def joined(*args, **kwargs):
        result = join(*args, **kwargs)
        library.emulated_thread_joined()
        return result

    return joined

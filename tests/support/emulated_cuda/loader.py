"""Adds the device when PyTorch is imported, so that a process that never imports it starts as quickly as ever."""

import ctypes
import sys
from functools import partial
from importlib import import_module
from importlib.machinery import PathFinder

from .build import library_path


def install():
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if "torch" in sys.modules:
        raise RuntimeError("The emulated CUDA device must be installed before PyTorch is imported.")
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name != "torch" and not name.startswith("phalanx."):
            return None
        if spec := PathFinder.find_spec(name, path):
            load = _import_torch if name == "torch" else _import_with_cpu_sizes
            spec.loader.exec_module = partial(load, spec.loader.exec_module)
        return spec


def _import_torch(execute, module):
    library = ctypes.CDLL(library_path(), ctypes.RTLD_GLOBAL)
    execute(module)
    import_module(".torch_cuda", __package__).install(library)
    import_module(".nccl", __package__).install(library)
    import_module(".functional_collectives", __package__).install()


def _import_with_cpu_sizes(execute, module):
    """Imports a module with the CPU's sizes. Node tests that are sized for a GPU would take hours here, so each
    constant GPU_X takes the value of CPU_X.
    """
    execute(module)
    constants = vars(module)
    for name in [name for name in constants if name.startswith("GPU_") and not name.endswith("_SECONDS")]:
        constants[name] = constants.get(name.replace("GPU_", "CPU_", 1), constants[name])

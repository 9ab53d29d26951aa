"""Python runs this at start, when its folder is on PYTHONPATH."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

HERE = Path(__file__).parent

sys.path.insert(0, str(HERE.parents[2]))
from support.emulated_cuda import install  # noqa: E402

del sys.path[0]
install()

# Python runs only the first module of this name, and the tests that plant faults have one too.
if hidden := PathFinder.find_spec("sitecustomize", [folder for folder in sys.path if Path(folder) != HERE]):
    hidden.loader.exec_module(module_from_spec(hidden))

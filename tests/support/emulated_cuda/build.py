"""Compiles the device's library on first use, and keeps it for as long as its source and PyTorch stay the same."""

import hashlib
import os
import subprocess
from importlib.machinery import PathFinder
from pathlib import Path

from phalanx.storage.lock import file_lock

SOURCE = Path(__file__).with_name("native")
CACHE = Path(__file__).parents[3] / "build" / "emulated_cuda"


def library_path():
    torch = Path(PathFinder.find_spec("torch").origin).parent
    if (torch / "lib" / "libtorch_cuda.so").exists():
        raise SystemExit(f"The emulated CUDA device needs a CPU build of PyTorch, and {torch} is a CUDA build.")
    command = [
        *(os.environ.get("CXX", "g++"), "-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", f"{torch}/include"),
        "-DNDEBUG",  # As in PyTorch's own build. Some of its classes have more members without it.
        *(f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "library.cpp", "-ltorch_cpu", "-lc10"),
    ]
    digest = hashlib.sha256(repr(command).encode())
    for path in [torch / "version.py", *sorted(SOURCE.iterdir())]:
        digest.update(path.read_bytes())
    library = Path(os.environ.get("EMULATED_CUDA_CACHE", CACHE)).absolute() / f"{digest.hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with file_lock(library.with_suffix(".lock")):
            if not library.exists():
                partial = library.with_suffix(".partial")
                subprocess.run([*command, "-o", partial], cwd=SOURCE, check=True)
                partial.rename(library)
    return library

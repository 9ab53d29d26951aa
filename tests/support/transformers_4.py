"""Runs a script under `transformers` 4.57, which is installed once into a folder that git ignores."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from phalanx.storage.lock import file_lock

CACHE = Path(__file__).resolve().parents[2] / ".transformers_4_cache"
PACKAGES = ("transformers==4.57.6", "huggingface_hub==0.36.2", "tokenizers==0.22.2")


def run_under_transformers_4(script, *words):
    """Returns what the script printed."""
    environment = os.environ | {"PYTHONPATH": str(_installed()), "HF_HUB_OFFLINE": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as modules:
        check = "import transformers; assert transformers.__version__.startswith('4.57')\n"
        command = [sys.executable, "-c", check + script, *map(str, words)]
        environment["HF_MODULES_CACHE"] = modules
        ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400, input="")
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def _installed():
    CACHE.mkdir(exist_ok=True)
    folder = CACHE / PACKAGES[0].partition("==")[2]
    with file_lock(CACHE / "lock"), tempfile.TemporaryDirectory(dir=CACHE) as partial:
        if not folder.exists():
            options = ["--no-deps", "--no-compile", "--retries=1", f"--target={partial}/packages"]
            command = [sys.executable, "-m", "pip", "install", *options, *PACKAGES]
            ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
            if ended.returncode:
                pytest.skip(f"transformers 4.57 could not be installed, as happens offline: {ended.stderr[-200:]}")
            Path(partial, "packages").rename(folder)
    return folder

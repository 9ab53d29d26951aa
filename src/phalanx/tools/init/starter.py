"""Writes the starter run: its run file, its model's config, and a corpus made of Python's standard library."""

import math
import sysconfig
from importlib import resources
from pathlib import Path
from string import Template

from phalanx.errors import InputError
from phalanx.runtime.process.devices import find_devices
from phalanx.runtime.process.fork_server import ForkServer

FILES = ("run.yaml", "model.json", "corpus.txt")
CORPUS_BYTES = 4_000_000


def write_starter(folder: Path) -> list[Path]:
    """Writes all of `FILES` or none, never overwrites, and returns their paths."""
    paths = [folder / name for name in FILES]
    written: list[Path] = []
    try:
        if taken := [path for path in paths if path.exists() or path.is_symlink()]:
            raise InputError(f"{taken[0]} already exists, and init never overwrites. Name another folder.")
        with ForkServer() as server:
            accelerators = find_devices("auto", server).count
        starter = resources.files("phalanx.tools.init")
        run = Template((starter / "run.yaml").read_text(encoding="utf-8")).substitute(_sizes(accelerators))
        contents = run.encode(), (starter / "model.json").read_bytes(), _standard_library_source()
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in zip(paths, contents, strict=True):
            with path.open("xb") as file:
                written.append(path)
                file.write(content)
    except OSError as error:
        for path in written:
            path.unlink()
        raise InputError(f"{error.filename or folder}: {error.strerror}. Name a folder that you can write.") from None
    return paths


def _sizes(accelerators: int | None) -> dict[str, object]:
    """Chooses two CPU ranks or a rank an accelerator, and a batch of about 12 that they share evenly."""
    ranks = accelerators or 2
    return {"dp": "auto" if accelerators else ranks, "global_batch": math.ceil(12 / ranks) * ranks}


def _standard_library_source() -> bytes:
    text = bytearray()
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        # The private ones include tables of build settings, with this machine's paths.
        if len(text) < CORPUS_BYTES and not module.name.startswith("_"):
            text += module.read_text(encoding="utf-8", errors="replace").encode()
    if not text:
        raise InputError("This Python ships its standard library without source, so there is no text for a corpus.")
    return bytes(text)

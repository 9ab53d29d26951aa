"""Writes what `phalanx doctor` measured where `phalanx plan` will look for it."""

from pathlib import Path

from phalanx.errors import InputError
from phalanx.plan.cluster.hardware import Hardware, local_hardware_file, write_hardware


def write_hardware_files(hardware: Hardware, out: Path | None) -> tuple[list[str], list[str]]:
    """Writes `out`, if given, and the file that `--hardware local` reads. Returns the files written, and any notes."""
    files, local_file = [], local_hardware_file()
    if out:
        write_hardware(hardware, out)
        files.append(str(out))
    try:
        write_hardware(hardware, local_file)
    except InputError as error:
        if not out:
            raise InputError(f"{error} Name one with --out, or set XDG_CACHE_HOME.") from None
        return files, [f"{local_file} cannot be written, so plan with --hardware {out} instead of local."]
    return [*files, str(local_file)], []

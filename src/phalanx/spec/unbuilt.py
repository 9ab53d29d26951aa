"""Settings that the run file knows and this release cannot honour. Building one deletes its row."""

from operator import attrgetter
from typing import Any

from phalanx.errors import InputError
from phalanx.spec.run import RunFile

# Key: the values that work.
_BUILT: dict[str, tuple[Any, ...]] = {
    "optimizer.name": ("adamw",),
    "optimizer.clip": ("global", "none"),
    "moe.dispatch": ("auto", "plain"),
    "moe.placement": ("fixed",),
    "moe.farskip": (0,),
    "guard.audit_every": (0,),
    "guard.spikes": ("report",),
}


def refuse_unbuilt(run: RunFile) -> None:
    for key, built in _BUILT.items():
        if (value := attrgetter(key)(run)) not in built:
            raise unbuilt(run.origin, f"{key}: {value}", f"Set {key} to {' or '.join(map(str, built))}")
    if run.faults:
        raise unbuilt(run.origin, "injecting faults", "Set faults to []")


def unbuilt(origin: str, what: str, fix: str) -> InputError:
    return InputError(f"{origin}: {what} is not built in this release. {fix}.")

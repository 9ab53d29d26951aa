"""This package holds the planner: which layouts fit, which is fastest, what a run costs, and how large the errors are.

`request` turns the input into one job on definite hardware. `search` finds layouts for it, which `costing` predicts
with the `memory` and `time` models. `result` ranks them, and `output` shows them. Nothing here imports PyTorch.
"""

import os
from collections.abc import Sequence
from typing import Any

__all__ = ["plan"]


def plan(model: str | os.PathLike[str], overrides: Sequence[str] = (), **options: Any) -> dict[str, Any]:
    """Returns what `phalanx plan --json` prints. Bad input raises `phalanx.errors.InputError`.

    `model` is a config, a model folder, a hub name or a run file, and `overrides` apply to a run file. The options
    are the command's, with underscores: `plan("config.json", hardware="h100-sxm", gpus=64, layout={"tp": 2})`.
    """
    # Imported here, so that the training loop can use one small module of this package without loading the rest.
    from phalanx.plan.request import make_request
    from phalanx.plan.result import make_plans

    return make_plans(make_request(model, overrides, options)).to_json()

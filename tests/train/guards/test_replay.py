import json

import pytest
from support.command import events, refusal, write_tiny_run
from support.warm import phalanx

from phalanx.errors import InputError
from phalanx.spec.config.faults import refuse_impossible_faults
from phalanx.spec.config.load import load_run
from phalanx.spec.job import resolve_job


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["faults=[{kind: crash, step: 3, rank: 2}]"], "no rank 2"),
        (["faults=[{kind: crash, step: 3, bit: 2}]"], "takes no bit"),
        (["train.numerics=fast", "guard.audit_every=5"], "audit_every=0"),
    ],
)
def test_a_fault_or_an_audit_that_cannot_happen_is_refused(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        refuse_impossible_faults(resolve_job(load_run(write_tiny_run(tmp_path), overrides)))


def test_replay_confirms_a_healed_step_and_exposes_a_flip_that_no_audit_saw(tmp_path):
    run_file, run_dir = write_tiny_run(tmp_path), tmp_path / "run"
    faults = [
        {"kind": "crash", "step": 3, "rank": 1},
        {"kind": "bitflip", "step": 7, "rank": 1},
        {"kind": "bitflip", "step": 12, "bit": 0},
    ]
    phalanx("train", run_file, "train.steps=14", f"faults={json.dumps(faults)}")
    assert [(each["cause"], each["rank"]) for each in events(run_dir, "incident")] == [("crash", 1), ("corruption", 1)]
    # They have fired, so a resume no longer needs their ranks.
    refuse_impossible_faults(resolve_job(load_run(run_file, ["layout.dp=1", f"faults={json.dumps(faults)}"])))

    assert "identical in every bit, and so are the weights" in phalanx("replay", run_dir, "--step", 10).stdout
    exposed = json.loads(phalanx("replay", run_dir, "--step", 13, "--json", status=1).stdout)
    assert exposed["from_step"] == 10 and exposed["differences"][0]["step"] == 12
    assert "no step 15" in refusal("replay", run_dir, "--step", 15)

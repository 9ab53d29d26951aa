"""The commands on two GPU ranks in bf16, with every default guard. Half of part 2 of `scripts/gpu`."""

import json
import os
import sys

import pytest
from support.command import TINY_MODEL, events, running, write_tiny_run
from support.gpu import DEVICE, REHEARSAL, SIZES, need_gpus
from support.ranks import show_gpus

pytestmark = pytest.mark.gpu

STEPS = 8
MODEL = TINY_MODEL | SIZES | {"model_type": "mixtral", "num_local_experts": 4, "max_position_embeddings": 512}
SETTINGS = (
    f"train={{steps: {STEPS}, global_batch: 4, precision: bf16, compile: false, device: {DEVICE}, sample_tokens: 0}}",
    "data.seq_len=256",
    "layout={dp: 2, ep: 2}",
    # `auto` may choose differently in two runs whose bits are compared.
    "moe={farskip: 1, dispatch: plain}",
    "train.attention=sdpa",
    "guard.audit_every=3",
    "cluster.ranks_per_node=2",
)


@pytest.fixture(scope="module", autouse=True)
def two_gpus():
    need_gpus(2)


def phalanx(command, folder, *words):
    """Runs it from the source tree, since a machine that only runs `scripts/gpu` has not installed it."""
    folder.mkdir(exist_ok=True)
    run_file = write_tiny_run(folder)
    (folder / "model.json").write_text(json.dumps(MODEL))
    program, environment = (sys.executable, "-m", "phalanx"), show_gpus(dict(os.environ))
    if "train.device=cpu" in words:
        environment.pop("PHALANX_SHARE_GPU", None)
    with running(command, run_file, *SETTINGS, *words, program=program, environment=environment) as job:
        return job.ends_with(0)


def train(folder, *overrides, **fault):
    print(phalanx("train", folder, f"faults={json.dumps([fault] if fault else [])}", *overrides), file=sys.stderr)
    return folder / "run"


def incidents(run):
    """Ranks that take turns on one device can be real stragglers."""
    return [(each["cause"], each.get("rank")) for each in events(run, "incident") if each["cause"] != "straggler"]


def by_step(run, field):
    return {step["step"]: step[field] for step in events(run, "step") if field in step}


def assert_same_bits(run, other):
    assert len(by_step(run, "checksum")) == STEPS
    for field in ("loss", "grad_norm", "checksum"):
        assert by_step(run, field) == by_step(other, field), field


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("undisturbed"))


def test_a_compiled_run_passes_its_audits_and_follows_the_cpu(tmp_path):
    compiled = not REHEARSAL
    # The sequences are long enough for the trial of attention kernels to include FlexAttention.
    data = "data.seq_len=512", "data.validation=0.01"
    defaults = f"train.compile={compiled}", "train.attention=auto", "moe.dispatch=auto", "train.sample_tokens=4"
    run = train(tmp_path / "gpu", *data, *defaults)
    (start,) = events(run, "start")
    assert (start["device"], start["precision"], start["compiled"]) == (DEVICE, "bf16", compiled)
    assert not incidents(run)
    assert {3, 6} <= by_step(run, "audit_seconds").keys()
    assert by_step(run, "snapshot_seconds") and events(run, "checkpoint") and events(run, "eval")
    assert events(run, "pace"), "the stragglers' timer reported nothing"
    on_a_cpu = train(tmp_path / "cpu", "train.device=cpu", "train.precision=fp32", *data)
    assert by_step(run, "loss") == pytest.approx(by_step(on_a_cpu, "loss"), rel=0.02)


@pytest.mark.parametrize("kind", ["hang", "crash"])
def test_a_lost_rank_is_named_and_the_run_goes_on_from_a_snapshot(tmp_path, undisturbed, kind):
    run = train(tmp_path, kind=kind, step=5, rank=1)
    assert incidents(run) == [(kind, 1)]
    assert [start["restored_from"] for start in events(run, "start")[1:]] == ["memory"]
    assert_same_bits(run, undisturbed)


def test_an_audit_names_the_rank_that_flipped_a_bit(tmp_path, undisturbed):
    run = train(tmp_path, kind="bitflip", step=3, rank=1, bit=3)
    assert incidents(run) == [("corruption", 1)]
    assert by_step(run, "loss") == by_step(undisturbed, "loss")


def test_verify_passes_as_configured(tmp_path):
    output = phalanx("verify", tmp_path, "--as-configured", "--json")
    verdict = next(json.loads(line) for line in output.splitlines() if line.startswith("{"))
    assert (verdict["status"], verdict["device"]) == ("passed", DEVICE)

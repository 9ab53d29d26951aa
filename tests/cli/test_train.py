"""Whole runs through the installed command, with real processes and signals."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import warm
from support.command import PHALANX, TINY_MODEL, assert_all_end, events, phalanx, refusal, running, write_tiny_run

from phalanx.spec.config.load import load_run

ENDLESS = ("train.steps=1000000", "checkpoint.every=1000000")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
TORCHRUN += ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


def losses(run_dir):
    return {record["step"]: record["loss"] for record in events(run_dir, "step")}


def last_checkpoint(run_dir):
    """Every tensor of the newest checkpoint, as bytes."""
    return [file.read_bytes() for file in sorted(Path(events(run_dir, "checkpoint")[-1]["path"]).glob("*.safetensors"))]


def worker_pids(run_dir):
    return [worker["pid"] for worker in events(run_dir, "start")[-1]["workers"]]


def wait_for_a_step(job, run_dir):
    before = len(events(run_dir, "step"))
    job.wait_until(lambda: len(events(run_dir, "step")) > before)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    run_file = write_tiny_run(tmp_path_factory.mktemp("undisturbed"))
    answer = json.loads(phalanx("train", run_file, "--json").stdout)
    run_dir = run_file.with_name("run")
    assert (answer["status"], answer["step"], answer["loss"]) == ("finished", 60, losses(run_dir)[60])
    return run_dir


@pytest.fixture
def run_file(tmp_path):
    return write_tiny_run(tmp_path)


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"


def test_init_trains_on_a_terminal_and_exports_what_transformers_loads(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = tmp_path / "my [demo]"
    run_file = json.loads(phalanx("init", folder, "--json").stdout)["run_file"]
    screen, terminal = pty.openpty()
    command = [PHALANX, "train", run_file, "train.steps=12", "optimizer.warmup_steps=2", "train.eval_samples=8"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        [*command, "train.sample_tokens=8", "train.global_batch=4"], stdout=terminal, stderr=terminal, env=environment
    ) as job:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # A terminal ends with an error.
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert job.returncode == 0, shown
    assert all(words in shown.decode() for words in ("step 12/12", "━", "validation loss", "A sample"))

    phalanx("export", folder / "runs" / "first", "--out", tmp_path / "out")
    tokens = AutoTokenizer.from_pretrained(tmp_path / "out")(
        Path(json.__file__).read_text()[-128:], return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model(tokens.input_ids, labels=tokens.input_ids).loss < 4.5  # ln 256 = 5.5 before training


def test_the_same_command_resumes_with_the_same_bits(undisturbed, run_file, run_dir):
    for send, number in [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGUSR1)]:
        with warm.running("train", run_file) as job:
            wait_for_a_step(job, run_dir)
            # One rank is held still, so that the run cannot finish before the signal arrives.
            os.kill(worker_pids(run_dir)[1], signal.SIGSTOP)
            send(job.pid, number)
            job.ends_with(75)
        assert (
            events(run_dir, "stopped")[-1]["step"] == events(run_dir, "checkpoint")[-1]["step"] == max(losses(run_dir))
        )
        assert events(run_dir, "incident")[-1]["evidence"] == number.name

    with running("train", run_file) as job:
        wait_for_a_step(job, run_dir)
        family = job.family()
        os.kill(worker_pids(run_dir)[1], signal.SIGSTOP)
        assert "in use by another job" in refusal("train", run_file)
        os.kill(job.pid, signal.SIGKILL)
        assert_all_end(family)

    warm.phalanx("train", run_file)
    assert events(run_dir, "start")[-1]["step"] > 0
    assert losses(run_dir) == losses(undisturbed)
    assert last_checkpoint(run_dir) == last_checkpoint(undisturbed) != []


def test_another_rank_count_keeps_the_data_order(undisturbed, run_file, run_dir):
    shutil.copytree(undisturbed, run_dir, ignore=shutil.ignore_patterns("step-00000060", "events.jsonl"))
    warm.phalanx("train", run_file, "layout.dp=3")
    assert len(worker_pids(run_dir)) == 3
    assert losses(run_dir) == pytest.approx({step: losses(undisturbed)[step] for step in range(51, 61)}, abs=1e-4)


def test_a_finished_run_and_a_changed_model_leave_the_run_alone(undisturbed, tmp_path):
    run_file, before = undisturbed.with_name("run.yaml"), contents(undisturbed)
    again = phalanx("train", undisturbed / "resolved.yaml", "--json")
    assert "already finished" in again.stderr and json.loads(again.stdout)["loss"] == losses(undisturbed)[60]
    assert load_run(undisturbed / "resolved.yaml").optimizer == load_run(run_file).optimizer

    (tmp_path / "deeper.json").write_text(json.dumps(TINY_MODEL | {"num_hidden_layers": 3}))
    assert "layers was 2, is now 3" in refusal("train", run_file, f"model.source={tmp_path / 'deeper.json'}")

    tokenizer = shutil.copytree(undisturbed / "tokenizer", tmp_path / "swapped") / "tokenizer.json"
    swapped = json.loads(tokenizer.read_text())
    swapped["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    tokenizer.write_text(json.dumps(swapped))
    assert "data.tokenizer" in refusal("train", run_file, "train.steps=70", f"data.tokenizer={tokenizer.parent}")
    assert contents(undisturbed).items() >= before.items()


def test_a_signal_before_the_ranks_start_is_a_clean_stop(run_file):
    with running("train", run_file, *ENDLESS) as job:
        family = job.wait_until(job.family)
        os.killpg(job.pid, signal.SIGUSR1)
        assert "Traceback" not in job.ends_with(75)
    assert_all_end(family)


def test_torchrun_stops_resumes_and_gives_the_same_bits(undisturbed, run_file, run_dir):
    with running("train", run_file, program=(*TORCHRUN, "--no-python", PHALANX)) as job:
        wait_for_a_step(job, run_dir)
        os.kill(worker_pids(run_dir)[1], signal.SIGTERM)
        assert job.ends_with(1).count("Stopped at step") == 1
    with running("train", run_file, program=(*TORCHRUN, "-m", "phalanx")) as job:
        assert job.ends_with(0).count("Finished at step 60") == 1
    assert [record["step"] for record in events(run_dir, "step")] == list(range(1, 61))
    assert last_checkpoint(run_dir) == last_checkpoint(undisturbed)


def test_torchrun_refuses_bad_input_once(run_file, run_dir):
    with running("train", run_file, "data.train=absent.txt", program=(*TORCHRUN, "-m", "phalanx")) as job:
        assert job.ends_with(1).count("error: ") == 1
    assert not run_dir.exists()

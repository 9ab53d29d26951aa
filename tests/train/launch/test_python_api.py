"""`phalanx.train.train`, called as people call it: from scripts, threads and torchrun, with real signals."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.command import TIMEOUT, assert_all_end, events, phalanx, running, write_tiny_run

from phalanx.errors import InputError, RunError
from phalanx.spec.config.load import load_run
from phalanx.train import train

SCRIPT_WITHOUT_A_MAIN_GUARD = """
import copy, json, os, signal, sys, threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import psutil
from phalanx.train import train
assert "torch" not in sys.modules
import torch
torch.set_num_threads(2)
torch.ones(300, 300) @ torch.ones(300, 300)
signal.signal(signal.SIGTERM, lambda *_: None)

def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    process = os.getcwd(), dict(os.environ), os.listdir("/proc/self/fd"), psutil.Process().children()
    of_torch = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    return handlers, signal.pthread_sigmask(signal.SIG_BLOCK, []), process, of_torch, copy.deepcopy(run)

run = {
    "run_dir": Path("run"),
    "model": {"source": Path("model.json")},
    "data": {"train": ("corpus.txt",), "tokenizer": "bytes", "seq_len": 16},
    "train": {"steps": 4, "global_batch": 6, "compile": False, "device": "cpu", "sample_tokens": 0},
    "optimizer": {"lr": 3e-4, "warmup_steps": 2},
    "guard": {"admission": False},
}
before = state()
first = train(run)
assert state() == before
with ThreadPoolExecutor() as pool:
    second = pool.submit(train, run, "train.steps=6").result()
assert state() == before
print(json.dumps([first, second]))
"""
STOPPED_TWICE = """
import sys
from phalanx.train import train
endless = ["train.steps=1e6", "checkpoint.every=1e6", "guard.admission=false"]
print("first:", train(sys.argv[1], endless)["status"], flush=True)
try:
    train(sys.argv[1], endless)
except KeyboardInterrupt:
    sys.exit(42)
"""
TWO_RUNS_ON_EVERY_RANK = """
import json, os, pathlib
from phalanx.errors import InputError
from phalanx.train import train
folder = pathlib.Path(__file__).parent
results = [
    train(folder / "run.yaml", [f"run_dir={folder / name}", "train.steps=3", layout])
    for name, layout in (("one", "layout=auto"), ("two", "layout={tp: 2}"))
]
try:
    train(folder / "run.yaml", ["train.stpes=3"])
except InputError as error:
    results.append(str(error))
(folder / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(results))
"""


def test_a_script_trains_a_dict_resumes_it_from_a_thread_and_is_left_as_it_was(tmp_path):
    write_tiny_run(tmp_path)
    script, run_dir = tmp_path / "scripts" / "train.py", tmp_path / "run"
    script.parent.mkdir()
    script.write_text(SCRIPT_WITHOUT_A_MAIN_GUARD)
    ended = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT)
    assert ended.returncode == 0, ended.stderr
    first, second = json.loads(ended.stdout)
    assert (first["status"], first["step"], first["loss"]) == ("finished", 4, events(run_dir, "step")[3]["loss"])
    assert "Finished at step 4" in ended.stderr
    assert [start["step"] for start in events(run_dir, "start")] == [0, 4]
    assert load_run(run_dir / "resolved.yaml").optimizer.lr == 3e-4
    assert second["step"] == 6 and second == json.loads(phalanx("train", run_dir / "resolved.yaml", "--json").stdout)


def test_sigterm_returns_stopped_and_ctrl_c_raises_once_the_run_is_saved(tmp_path):
    run_dir = tmp_path / "run"
    with running(write_tiny_run(tmp_path), program=(sys.executable, "-c", STOPPED_TWICE)) as job:
        job.wait_until(lambda: events(run_dir, "step"))
        os.kill(job.pid, signal.SIGTERM)
        job.wait_until(lambda: "first: stopped" in job.output())
        [stopped] = events(run_dir, "stopped")
        job.wait_until(lambda: events(run_dir, "step")[-1]["step"] > stopped["step"])
        family = job.family()
        os.killpg(job.pid, signal.SIGINT)
        assert "Traceback" not in job.ends_with(42)
    assert_all_end(family)
    assert [incident["evidence"] for incident in events(run_dir, "incident")] == ["SIGTERM", "SIGINT"]
    assert events(run_dir, "checkpoint")[-1]["step"] == events(run_dir, "step")[-1]["step"]


def test_an_exception_from_another_signals_handler_waits_until_the_run_is_saved(tmp_path):
    script = "import signal, sys; signal.signal(signal.SIGUSR2, lambda *_: sys.exit(43))" + STOPPED_TWICE
    run_dir = tmp_path / "run"
    with running(write_tiny_run(tmp_path), program=(sys.executable, "-c", script)) as job:
        job.wait_until(lambda: events(run_dir, "step"))
        os.kill(job.pid, signal.SIGUSR2)
        job.ends_with(43)
    assert [each["step"] for each in events(run_dir, "checkpoint")] == [events(run_dir, "step")[-1]["step"]]


@pytest.mark.parametrize("victim", ["caller", "launcher"])
def test_a_killed_process_takes_the_run_with_it(tmp_path, victim):
    with running(write_tiny_run(tmp_path), program=(sys.executable, "-c", STOPPED_TWICE)) as job:
        job.wait_until(lambda: events(tmp_path / "run", "launch"))
        family = job.family()
        [launcher] = psutil.Process(job.pid).children()
        if victim == "caller":
            job.process.kill()
        else:
            launcher.kill()
            assert "RunError: The run's launcher was killed by SIGKILL" in job.ends_with(1)
        assert_all_end(family)


def test_every_rank_of_torchrun_gets_the_same_results(tmp_path):
    write_tiny_run(tmp_path)
    (tmp_path / "script.py").write_text(TWO_RUNS_ON_EVERY_RANK)
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"
    with running(
        "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", tmp_path / "script.py", program=torchrun
    ) as job:
        job.ends_with(0)
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2))
    one, two, refusal = first
    assert first == second and "Did you mean train.steps" in refusal
    assert [Path(each["run_dir"]).name for each in (one, two)] == ["one", "two"]
    assert one["step"] == 3 and one["loss"] == pytest.approx(two["loss"], abs=1e-4)


def test_a_failed_run_raises_its_error(tmp_path):
    with pytest.raises(RunError, match="finite"):
        train(
            write_tiny_run(tmp_path),
            ["optimizer.lr=1e30", "guard.spikes=report", "guard.admission=false", "layout.dp=1"],
        )


def nested_in_itself():
    run = {}
    run["model"] = run
    return run


@pytest.mark.parametrize(
    ("run", "overrides", "named"),
    [
        ("absent.yaml", (), "absent.yaml cannot be read"),
        ({"train": {"stpes": 3}}, (), "the run's settings: train.stpes .* train.steps"),
        ({"model": {"source": object()}}, (), "model.source is of type object"),
        ({"seed": 1, "Seed": 2}, (), "set twice"),
        (nested_in_itself(), (), "nests more than"),
        (None, (), "run is of type NoneType"),
        ("run.yaml", {"train.steps": 3}, "key=value"),
        ("run.yaml", [("train.steps", 3)], "key=value"),
    ],
)
def test_bad_input_raises_one_error_and_writes_nothing(tmp_path, monkeypatch, capfd, run, overrides, named):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=named):
        train(run, overrides)
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")

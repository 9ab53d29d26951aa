"""The script that `phalanx sbatch` prints, run by bash against stand-ins for Slurm's commands."""

import json
import os
import signal
import subprocess
from contextlib import redirect_stdout
from io import BytesIO, TextIOWrapper

import pytest
from support.command import running, write_tiny_run

from phalanx.cli.sbatch import sbatch
from phalanx.errors import InputError

FINISHED, STOPPED = {"status": "finished"}, {"status": "stopped"}
FAILED = {"status": "failed", "error": '"status": "stopped", "too_few_nodes": true', "too_few_nodes": False}
SHORT = {"status": "failed", "too_few_nodes": True}


def script_for(run_file, *overrides, **options):
    with redirect_stdout(TextIOWrapper(BytesIO())) as printed:
        sbatch(run_file, list(overrides), **options)
    return printed.buffer.getvalue().decode()


class Turns:
    def __init__(self, folder):
        self.folder = folder
        (folder / "bin").mkdir()
        (folder / "job").write_text(script_for(write_tiny_run(folder)))
        (folder / "requeues").touch()
        self.stand_in("scontrol", 'echo "$@" >>requeues')
        self.stand_in("squeue", "echo RUNNING")
        self.bash = ("env", f"PATH={folder}/bin:{os.environ['PATH']}", "SLURM_JOB_ID=7", "bash", folder / "job")

    def stand_in(self, name, code):
        (self.folder / "bin" / name).write_text(f"#!/bin/bash\n{code}\n")
        (self.folder / "bin" / name).chmod(0o755)

    def take(self, status, *answers, first=":"):
        (self.folder / "answers").write_text("".join(json.dumps(answer) + "\n" for answer in answers))
        self.stand_in("srun", f"{first}; cat answers; exit {status}")
        return subprocess.run(self.bash, timeout=60).returncode

    @property
    def requeues(self):
        return (self.folder / "requeues").read_text().splitlines()


@pytest.fixture
def turns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Turns(tmp_path)


@pytest.mark.parametrize(
    ("srun_status", "answers", "status", "requeues"),
    [
        (0, [FINISHED, FINISHED], 0, 0),
        (137, [FINISHED], 0, 0),
        (75, [STOPPED, FINISHED], 0, 0),
        (75, [STOPPED, STOPPED], 75, 1),
        (137, [STOPPED], 75, 1),
        (128 + signal.SIGUSR1, [], 75, 1),
        (137, [SHORT], 137, 1),
        (1, [FAILED, FAILED], 1, 0),
        (2, [], 2, 0),
        (137, [], 137, 0),
    ],
)
def test_only_a_run_that_can_go_on_is_requeued(turns, srun_status, answers, status, requeues):
    assert turns.take(srun_status, *answers) == status
    assert turns.requeues == ["requeue 7"] * requeues


def test_turns_without_a_checkpoint_do_not_go_on_for_ever(turns):
    for step in range(4):
        assert turns.take(75, STOPPED) == 75
        assert turns.take(75, STOPPED, first=f"mkdir -p run/checkpoints/{step}") == 75
    assert len(turns.requeues) == 8
    assert [turns.take(75, STOPPED) for _ in range(3)] == [75, 75, 1]
    assert len(turns.requeues) == 10


@pytest.mark.parametrize(("number", "requeues"), [(signal.SIGUSR1, 1), (signal.SIGTERM, 0)])
def test_the_script_outlives_a_signal_until_the_save_is_whole(turns, tmp_path, number, requeues):
    # The warning must be passed on. Slurm sends SIGTERM to the tasks itself.
    wait = "until [[ $told || -e told ]]; do sleep 0.01; done"
    turns.stand_in("srun", f"trap told=1 USR1; touch began; {wait}; sleep 0.2; touch saved; exit 75")
    turns.stand_in("scontrol", '[[ -e saved ]] && echo "$@" >>requeues')
    with running(program=turns.bash) as job:
        job.wait_until((tmp_path / "began").exists)
        os.kill(job.pid, number)
        if number == signal.SIGTERM:
            (tmp_path / "told").touch()
        job.ends_with(75)
    assert (tmp_path / "saved").exists() and len(turns.requeues) == requeues


def test_a_job_that_was_cancelled_unheard_is_not_requeued(turns):
    turns.stand_in("squeue", "echo COMPLETING")
    assert turns.take(75, STOPPED) == 75 and not turns.requeues


def test_paths_and_overrides_stay_text(turns, tmp_path, monkeypatch):
    odd = tmp_path / "a b'\"$(touch made)`touch made`;\n#SBATCH --hold\n"
    odd.mkdir()
    monkeypatch.chdir(odd)
    override = "run_dir=it's $(touch made) *"
    (tmp_path / "job").write_text(script_for(write_tiny_run(odd), override))
    turns.stand_in("srun", "printf '%s\\0' \"$@\" >arguments; exit 75")
    assert subprocess.run(turns.bash, timeout=60).returncode == 75
    assert (odd / "arguments").read_text().split("\0")[-3:-1] == [str(odd / "run.yaml"), override]
    assert not list(tmp_path.rglob("made")) and "\n#SBATCH --hold" not in (tmp_path / "job").read_text()


def test_options_reach_slurm(tmp_path):
    options = {"partition": "a,b", "account": "lab", "time": "10", "gpus_per_node": "h100:8", "cpus_per_task": 4}
    lines = script_for(write_tiny_run(tmp_path), "cluster.nodes=2", "cluster.spares=1", **options).splitlines()
    expected = [f"{name.replace('_', '-')}={value}" for name, value in options.items()]
    for option in [*expected, "nodes=3", "signal=B:USR1@120", "open-mode=append", "no-kill", "requeue"]:
        assert f"#SBATCH --{option}" in lines
    assert "#SBATCH --exclusive" not in lines


@pytest.mark.parametrize(
    ("overrides", "options", "named"),
    [
        ([], {"job_name": "a\n#SBATCH --hold"}, "--job-name"),
        ([], {"time": "soon"}, "--time"),
        ([], {"time": "0-0:5", "warning_seconds": 300}, "--warning-seconds"),
        ([], {"gpus_per_node": "all"}, "--gpus-per-node"),
        (["cluster.nodes=2"], {"nodes": 3}, "cluster.nodes is 2"),
        (["train.device=cuda"], {"nodes": 2, "gpus_per_node": "8"}, "ranks at hand are 16"),
        (["model.source=absent.json", "layout=auto"], {}, "model.source"),
    ],
)
def test_mistakes_are_found_before_the_queue(tmp_path, overrides, options, named):
    with pytest.raises(InputError, match=named):
        script_for(write_tiny_run(tmp_path), *overrides, **options)

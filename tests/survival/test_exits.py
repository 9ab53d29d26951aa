"""Whatever ends a job, the steps that it has trained reach the disk."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support.command import TINY_MODEL, write_tiny_run
from support.drill import Drill, undisturbed

from phalanx.checkpoint.directory import list_checkpoints
from phalanx.events.reader import read_events
from phalanx.train.checkpointing import disk as disk_checkpoints
from phalanx.train.checkpointing import rescue

RUN = ("train.steps=24", "train.numerics=exact", "train.micro_batch=1", "train.threads=1", "checkpoint.every=1000")
RUN += ("data.validation=0.05", "train.eval_samples=18")
TWO_NODES = ("cluster.rendezvous=127.0.0.1:0", "cluster.nodes=2")


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return undisturbed(tmp_path_factory.mktemp("twin"), *RUN, "layout.dp=1")


def saved_steps(drill):
    return [checkpoint.step for checkpoint in list_checkpoints(drill.run_dir)]


def resumed(drill):
    """The result of finishing the run on one node."""
    with Drill(drill.folder, *RUN) as again:
        (drill.folder / "slow").unlink(missing_ok=True)
        again.start()
        return again.finish().result()


def test_the_last_node_saves_both_nodes_state_with_no_data_or_model_folder(twin, tmp_path):
    with Drill(tmp_path, *RUN, *TWO_NODES, "cluster.wait_seconds=6") as drill:
        drill.slow(True)
        for name in "ab":
            drill.start(name)
        drill.wait_for_steps(on="ab")
        drill.wait_for_steps(on="ab")
        for name in ("corpus.txt", "model.json"):
            (tmp_path / name).unlink()
        drill.kill(drill.coordinator())
        [last] = drill.nodes.values()
        assert "Only 1 of the 2 nodes" in last.ends_with(1)
        [saved] = saved_steps(drill)
        assert saved >= 1 and not drill.events("stopped")
    assert resumed(drill) == twin
    assert (drill.events("start")[-1]["step"], drill.events("start")[-1]["restored_from"]) == (saved, "disk")


def test_data_that_comes_back_and_a_new_shard_change_no_bit_even_across_a_restart(tmp_path):
    experts = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.01}
    text, shards = (write_tiny_run(tmp_path).parent / "corpus.txt").read_bytes(), tmp_path / "shards"
    shards.mkdir()
    for number in range(200):  # More than a rank keeps open.
        (shards / f"{number:03}.txt").write_bytes(text[400 * number : 400 * (number + 1)])
    settings = (f"data.train={shards}/*.txt", "train.steps=24", "layout.ep=2", "checkpoint.every=1000")
    expected = undisturbed(tmp_path / "twin", *settings, model=experts)
    with Drill(tmp_path, *settings, "guard.hang_seconds=4", model=experts) as drill:
        drill.slow(True)
        drill.start()
        start = drill.wait_for_steps(on=1)
        (shards / "000a.txt").write_bytes(text)
        shards.rename(tmp_path / "away")
        [saved] = drill.wait_until(lambda: drill.events("checkpoint"))
        assert saved["step"] == drill.events("step")[-1]["step"]
        os.kill(start["workers"][1]["pid"], signal.SIGKILL)
        drill.wait_until(lambda: sum("Waiting up to" in each["text"] for each in drill.events("notice")) == 2)
        (tmp_path / "away").rename(shards)
        drill.slow(False)
        assert drill.finish().result() == expected
    assert {incident["cause"] for incident in drill.events("incident")} == {"storage", "crash"}


@pytest.mark.parametrize("launcher", ["agent", "torchrun"])
def test_data_that_stays_away_ends_the_run_with_every_step_saved(launcher, tmp_path):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python")
    torchrun += ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    with Drill(tmp_path, *RUN, "train.steps=1e6", "guard.data_wait_seconds=1") as drill:
        node = drill.start(prefix=torchrun if launcher == "torchrun" else None)
        drill.wait_for_steps(on=1)
        os.truncate(tmp_path / "corpus.txt", 0)
        output = node.ends_with(1 if launcher == "torchrun" else 2)
    assert "corpus.txt" in output.partition("error: ")[2] and "guard.data_wait_seconds" in output
    assert launcher == "torchrun" or (output.count("error: ") == 1 and "Traceback" not in output)
    assert saved_steps(drill)[0] == drill.events("step")[-1]["step"]


def test_a_spare_takes_the_jobs_list_of_files_and_is_refused_if_their_contents_differ(twin, tmp_path):
    with Drill(tmp_path, *RUN, *TWO_NODES, f"data.train={tmp_path}/corpus*.txt") as drill:

        def refusal():
            drill.start("d")
            return drill.nodes.pop("d").ends_with(2)

        # The ranks stand still in their last step but one, with the data open.
        (tmp_path / "plan.json").write_text(json.dumps([{"where": "forward", "step": 23, "rank": 0, "action": "hang"}]))
        drill.overrides += ("guard.hang_seconds=1000",)
        for name in "ab":
            drill.start(name)
        drill.wait_until((tmp_path / "fired-0").exists)
        corpus, model = tmp_path / "corpus.txt", tmp_path / "model.json"
        kept = corpus.rename(tmp_path / "kept")
        assert "Node d cannot read the job's data" in refusal()
        corpus.write_bytes(kept.read_bytes().replace(b"Popen", b"popen", 1))
        assert "data.train has other contents on node d" in refusal()
        kept.replace(corpus)
        model.write_text(json.dumps(TINY_MODEL | {"rms_norm_eps": 0.1}))
        assert "model.source has other contents on node d" in refusal()
        model.write_text(json.dumps(TINY_MODEL))
        (tmp_path / "corpus-new.txt").write_text("A new shard. " * 100)
        spare = drill.start("c")
        drill.wait_until(lambda: "stands by" in spare.output())
        model.unlink()
        drill.kill(drill.coordinator())
        assert drill.finish().result() == twin
    assert [each["action"] for each in drill.events("incident")][:3] == ["refused node d"] * 3
    order = [record["event"] for record in read_events(drill.run_dir)]
    assert [event for event in order if event in ("checkpoint", "eval", "done")][-3:] == ["checkpoint", "eval", "done"]


def test_a_job_whose_nodes_hold_different_files_does_not_start(tmp_path):
    with Drill(tmp_path, *RUN, *TWO_NODES) as drill:
        first = drill.start("a")
        drill.wait_until(lambda: "Waiting" in first.output())
        (tmp_path / "corpus.txt").write_bytes((tmp_path / "corpus.txt").read_bytes().upper())
        for node in (drill.start("b"), first):
            assert "data.train has other contents on node b than on node a" in node.ends_with(2)
    assert not drill.events("start")


def test_a_stop_interrupts_an_evaluation_and_the_next_start_does_it(twin, tmp_path):
    plan = [("inference", 10, 1, "stop"), ("inference", 24, 0, "stop")]
    with Drill(tmp_path, *RUN, "train.eval_every=10", plan=plan) as drill:
        for saved, evaluated in ((10, []), (24, [10, 20])):
            drill.start().ends_with(75)
            assert (saved_steps(drill)[0], [each["step"] for each in drill.events("eval")]) == (saved, evaluated)
        drill.start()
        assert drill.finish().result() == twin
    assert [each["step"] for each in drill.events("eval")] == [10, 20, 24] and len(drill.events("step")) == 24


def test_a_bug_that_repeats_costs_no_step_even_without_snapshots(tmp_path):
    with Drill(tmp_path, *RUN, "checkpoint.snapshots=false", plan=[("backward", 5, 1, "raise", True)]) as drill:
        assert "the planted bug" in drill.start().ends_with(1)
    assert saved_steps(drill) == [4]


def test_a_stop_during_the_sample_leaves_a_finished_run(tmp_path):
    settings = ("train.steps=2", "data.validation=none", "train.sample_tokens=50")
    with Drill(tmp_path, *settings, plan=[("inference", 2, 1, "stop")]) as drill:
        drill.start().ends_with(0)
    assert saved_steps(drill) == [2] and drill.events("done") and not drill.events("sample")


def test_a_last_save_that_the_folder_will_not_take_goes_beside_it(twin, tmp_path, monkeypatch):
    for module in (disk_checkpoints, rescue):  # The ranks are forked from this process.
        monkeypatch.setattr(module, "RETRY_SECONDS", 0.01)
    with Drill(tmp_path, *RUN, plan=[("update", 3, 0, "freeze"), ("forward", 5, 1, "stop")]) as drill:
        agent = drill.start("a", "guard.hang_seconds=1000")
        drill.wait_until((tmp_path / "fired-0").exists)
        checkpoints = drill.run_dir / "checkpoints"
        checkpoints.symlink_to(tmp_path / "unmounted")
        rank = psutil.Process(drill.wait_until(lambda: drill.events("start"))[0]["workers"][0]["pid"])
        drill.wait_until(lambda: rank.status() == psutil.STATUS_STOPPED)
        rank.resume()
        message = agent.ends_with(1).partition("error: ")[2]
    [saved] = tmp_path.glob("run-overflow-*/checkpoints/step-00000005")
    assert f"It is in {saved} instead" in message and not drill.events("checkpoint")
    checkpoints.unlink()
    checkpoints.mkdir()
    saved.rename(checkpoints / saved.name)
    assert resumed(drill) == twin
    assert drill.events("start")[-1]["step"] == 5


def test_a_spike_on_a_full_disk_is_saved_once_there_is_room_and_then_rolled_back(tmp_path):
    disk = tmp_path / "run"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the privilege to mount a tmpfs")
    settings = ("train.steps=50", "checkpoint.every=1000", "faults=[{kind: bad_gradient, step: 36, steps: 6}]")
    try:
        with Drill(tmp_path, *settings) as drill:
            drill.slow(True)
            agent = drill.start()
            drill.wait_for_steps(on=1)
            with pytest.raises(OSError), (disk / "filler").open("wb") as filler:
                filler.write(bytes(5 << 20))
            drill.slow(False)
            drill.wait_until(lambda: "could not be saved" in agent.output())
            (disk / "filler").unlink()
            assert "cannot note that" in agent.ends_with(1)
            assert saved_steps(drill) == [37]
            drill.start().ends_with(0)
            assert len(drill.events("rollback")) == 1 and saved_steps(drill)[0] == 50
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)

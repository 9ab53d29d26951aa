"""Faults inside the ranks of one node."""

import json
import os
import shlex
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
from support.command import assert_all_end
from support.drill import Drill, undisturbed

from phalanx.checkpoint.directory import list_checkpoints
from phalanx.runtime.process.signals import ECHO_SECONDS

EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.01}
EVERY_PHASE = [
    ("forward", 4, 1, "kill"),
    ("backward", 7, 0, "kill"),
    ("update", 10, 1, "kill"),
    ("snapshot", 13, 0, "kill"),
    ("recovery", 11, 1, "kill"),
    ("save", 20, 1, "kill"),
]
QUICK_TO_JUDGE = "guard.hang_seconds=4"


def test_kills_in_every_phase_leave_the_bits_of_a_pipeline_with_experts(tmp_path):
    settings = ("layout.pp=2", "layout.ep=2", "train.global_batch=4", "train.steps=24", "checkpoint.every=20")
    with Drill(tmp_path, *settings, plan=EVERY_PHASE, model=EXPERTS) as drill:
        drill.start()
        assert drill.finish().result() == undisturbed(tmp_path / "twin", *settings, model=EXPERTS)
    assert len(list(tmp_path.glob("fired-*"))) == len(EVERY_PHASE)
    blamed = sorted((incident["cause"], incident["rank"]) for incident in drill.events("incident"))
    assert blamed == sorted(("crash", fault[2]) for fault in EVERY_PHASE)
    assert {start["restored_from"] for start in drill.events("start")[1:]} == {"memory"}


def test_hangs_name_their_culprit_and_reach_the_users_command(tmp_path):
    plan = [("backward", 3, 2, "hang"), ("update", 6, 1, "freeze"), ("reduction", 9, 1, "wrong collective")]
    settings = ("layout.dp=3", "train.steps=11")
    hook = f"guard.on_incident=cat >> {tmp_path / 'heard'}"
    with Drill(tmp_path, *settings, QUICK_TO_JUDGE, hook, plan=plan) as drill:
        drill.start()
        assert drill.finish().result() == undisturbed(tmp_path / "twin", *settings)
    stuck, frozen, mismatch = incidents = drill.events("incident")
    assert [(each["kind"], each["rank"]) for each in incidents] == [("stuck", 2), ("frozen", 1), ("mismatch", 1)]
    assert stuck["cause"] == frozen["cause"] == "hang"
    assert "dawdle_for_ever" in stuck["evidence"] and "waits for it to join" in stuck["evidence"]
    assert "broadcast" in mismatch["evidence"] and "all_reduce" in mismatch["evidence"]
    heard = [json.loads(line) for line in (tmp_path / "heard").read_text().splitlines()]
    assert [each["evidence"] for each in heard] == [each["evidence"] for each in incidents]


def test_a_bug_that_repeats_stops_the_run_with_its_message_and_saves_its_snapshot(tmp_path):
    posted = []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_error(500)

    with HTTPServer(("127.0.0.1", 0), Webhook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hook = f"guard.on_incident=http://127.0.0.1:{server.server_port}/"
        with Drill(tmp_path, hook, "checkpoint.every=50", plan=[("forward", 27, 1, "raise", True)]) as drill:
            output = drill.start().ends_with(1)
        server.shutdown()
    assert "ValueError: the planted bug" in output.partition("error: ")[2]
    assert [incident["action"] for incident in posted] == ["restarted the ranks"] * 2 + ["ended the job"]
    assert list_checkpoints(drill.run_dir)[0].step == 26


def test_a_second_ctrl_c_kills_ranks_that_cannot_save(tmp_path):
    with Drill(tmp_path, "guard.hang_seconds=1000", plan=[("forward", 3, 1, "hang")]) as drill:
        agent = drill.start()
        drill.wait_until(lambda: (tmp_path / "fired-0").exists() and drill.events("step"))
        family = agent.family()
        os.killpg(agent.pid, signal.SIGINT)
        agent.wait_until(lambda: "SIGINT" in agent.output())
        time.sleep(2 * ECHO_SECONDS)
        os.killpg(agent.pid, signal.SIGINT)
        assert "Traceback" not in agent.ends_with(130)
    assert_all_end(family)


def test_a_damaged_snapshot_is_reported_and_an_older_state_is_used(tmp_path):
    with Drill(tmp_path, QUICK_TO_JUDGE, "train.steps=30", plan=[("forward", 25, 0, "hang")]) as drill:
        agent = drill.start()
        drill.wait_until((tmp_path / "fired-0").exists)
        descriptors = [f"/proc/{agent.pid}/fd/{fd}" for fd in os.listdir(f"/proc/{agent.pid}/fd")]  # noqa: PTH208
        for path in descriptors:
            if "phalanx-snapshot" in os.path.realpath(path):
                with open(path, "r+b") as memory:  # noqa: PTH123
                    memory.seek(70_000)
                    memory.write(b"damage")
        losses, _ = drill.finish().result()
    assert "corruption" in [incident["cause"] for incident in drill.events("incident")]
    assert (drill.events("start")[-1]["restored_from"], drill.events("start")[-1]["step"]) == ("disk", 20)
    first_time = {record["step"]: record["loss"] for record in reversed(drill.events("step"))}
    assert losses == first_time and len(losses) == 30


def test_a_full_disk_costs_neither_the_last_checkpoint_nor_the_run(tmp_path):
    disk = tmp_path / "run"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the privilege to mount a tmpfs")
    try:
        with Drill(tmp_path, "checkpoint.every=4") as drill:
            drill.slow(True)
            agent = drill.start()
            drill.wait_until(lambda: drill.events("checkpoint"))
            with pytest.raises(OSError), (disk / "filler").open("wb") as filler:
                filler.write(bytes(5 << 20))
            drill.wait_until(lambda: "was not saved" in agent.output())
            psutil.Process(drill.events("start")[0]["workers"][1]["pid"]).kill()
            drill.wait_until(lambda: "in memory:" in agent.output())
            assert list_checkpoints(disk)
            (disk / "filler").unlink()
            drill.slow(False)
            losses, _ = drill.finish().result()
        assert sorted(losses) == list(range(1, 61))
        assert {incident["cause"] for incident in drill.events("incident")} == {"storage", "crash"}
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_killed_fork_server_is_replaced(tmp_path):
    with Drill(tmp_path, "layout.dp=1") as drill:
        drill.slow(True)
        node = drill.start(prefix=())
        rank = drill.wait_for_steps(on=1)["workers"][0]["pid"]
        (server := psutil.Process(rank).parent()).kill()
        assert server.pid != node.pid
        assert_all_end([rank])
        drill.slow(False)
        drill.finish()
    assert [incident["cause"] for incident in drill.events("incident")] == ["crash"]
    assert drill.events("start")[-1]["restored_from"] == "memory"


def test_running_out_of_memory_ends_the_run_once_with_its_steps_saved_and_a_layout_to_paste(tmp_path):
    settings = ("train.steps=8", "checkpoint.every=100", "train.global_batch=32", "data.seq_len=128")
    with Drill(tmp_path, *settings, plan=[("backward", 6, 1, "allocate")]) as drill:
        output = drill.start().ends_with(1)
        [incident], [saved] = drill.events("incident"), list_checkpoints(drill.run_dir)
        assert (incident["kind"], incident["rank"], "node" in incident) == ("host memory", 1, False)
        assert len(drill.events("start")) == 1 and saved.step >= 1
        message = output[output.index("error: Rank 1 ran out of host memory") :]
        assert f"Step {saved.step} is saved" in message and "Traceback" not in output
        drill.start("a", *shlex.split(message.splitlines()[-1])).ends_with(0)
        first, second = drill.events("start")
        assert second["step"] == saved.step and second["plan"]["memory_bytes"] < first["plan"]["memory_bytes"]

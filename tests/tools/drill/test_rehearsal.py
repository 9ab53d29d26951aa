import json
import shutil
import signal
from pathlib import Path

import pytest
from support.command import assert_all_end, events, phalanx, refusal, running, write_tiny_run

from phalanx.checkpoint.directory import list_checkpoints
from phalanx.tools.drill.compare import compare

SEVERAL_NODES = ("cluster.nodes=2", "cluster.spares=1", "guard.hang_seconds=2")


@pytest.fixture(scope="module")
def drilled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drill")
    hook = f"guard.on_incident=touch {folder / 'paged'}"
    words = ("drill", write_tiny_run(folder), *SEVERAL_NODES, hook, "guard.stragglers=false", "--faults", 7, "--json")
    return folder, json.loads(phalanx(*words).stdout)


def test_a_drill_survives_its_faults_and_ends_with_the_twins_bits(drilled):
    folder, result = drilled
    assert (result["verdict"], result["same_bits"], result["leaked_processes"]) == ("passed", True, [])
    kinds = {"crash", "hang", "freeze", "preempt", "bitflip", "node_lost", "storage"}
    assert {fault["kind"] for fault in result["faults"]} == kinds
    causes = {incident["cause"] for incident in events(Path(result["run_dir"]), "incident")}
    assert causes >= {"crash", "hang", "corruption", "node_lost", "storage"}
    assert not (folder / "run").exists() and not (folder / "paged").exists()
    assert any("guard.stragglers is off" in note for note in result["notes"])


def test_one_other_bit_in_a_checkpoint_is_a_difference(drilled, tmp_path):
    twin, steps = Path(drilled[1]["twin_dir"]), drilled[1]["steps"]
    shutil.copytree(twin, copy := tmp_path / "copy")
    assert compare(copy, twin, steps)["identical"]
    file = list_checkpoints(copy)[0].data_file(1)
    data = bytearray(file.read_bytes())
    data[-4] ^= 1
    file.write_bytes(data)
    found = compare(copy, twin, steps)
    assert not found["identical"] and len(found["unlike_tensors"]) == 1


def test_ctrl_c_leaves_no_process(tmp_path):
    with running("drill", write_tiny_run(tmp_path)) as drill:
        family = drill.wait_until(lambda: found if len(found := drill.family()) >= 2 else None)
        drill.process.send_signal(signal.SIGINT)
        assert "interrupted" in drill.ends_with(130)
    assert_all_end(family)


def test_a_cluster_that_this_machine_cannot_hold_is_sent_to_the_simulation(tmp_path):
    assert "--simulate" in refusal("drill", write_tiny_run(tmp_path), "cluster.nodes=500000")

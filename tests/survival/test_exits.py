"""Whatever ends a job, the steps that it has trained reach the disk."""

import pytest
from support.drill import Drill, undisturbed

from phalanx.store import list_checkpoints

RUN = ("train.steps=24", "train.numerics=exact", "train.micro_batch=1", "train.threads=1", "checkpoint.every=1000")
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

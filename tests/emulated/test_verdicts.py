"""The installed command on emulated GPUs that get stuck in a kernel, or run out of memory."""

import json
import shlex
from contextlib import ExitStack

import pytest
from support import emulated_cuda
from support.command import TINY_MODEL, events, phalanx, running, write_tiny_run

from phalanx.store import list_checkpoints

ON_A_GPU = ("train.device=cuda", "guard.admission=false", "guard.telemetry=false", "guard.stragglers=false")
ENDLESS = ("train.steps=100000", "checkpoint.every=100000", "guard.hang_seconds=4")


def steps_since_the_start(job, run_dir, starts):
    """Waits until the ranks have started that often, and taken three more steps. Returns their start."""

    def stepping():
        for start in events(run_dir, "start")[starts - 1 :]:
            return start if any(step["step"] > start["step"] + 3 for step in events(run_dir, "step")) else None
        return None

    return job.wait_until(stepping)


@pytest.mark.parametrize(
    ("layout", "nodes", "spares"), [("{dp: 1}", 1, 0), ("{dp: 1, pp: 2}", 2, 1), ("{dp: 1, tp: 2, ep: 2}", 2, 1)]
)
def test_a_stuck_gpu_is_named_and_a_spare_takes_its_nodes_place(tmp_path, layout, nodes, spares):
    run_dir, cluster = tmp_path / "run", {"nodes": nodes, "spares": spares, "rendezvous": "127.0.0.1:0"}
    words = (
        "train",
        write_tiny_run(tmp_path),
        *ON_A_GPU,
        *ENDLESS,
        f"layout={layout}",
        f"cluster={json.dumps(cluster)}",
    )
    if "ep" in layout:
        experts = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
        (tmp_path / "model.json").write_text(json.dumps(TINY_MODEL | experts))
    with ExitStack() as stack:
        environment = emulated_cuda.environment(devices=1)
        agents = [
            stack.enter_context(running(*words, f"cluster.node=n{number}", environment=environment))
            for number in range(nodes + spares)
        ]
        stuck = steps_since_the_start(agents[0], run_dir, starts=1)["workers"][0]
        agents[0].wait_until(lambda: sum("stands by" in agent.output() for agent in agents) == spares)
        emulated_cuda.stick_device(stuck["pid"])
        restart = steps_since_the_start(agents[0], run_dir, starts=2)
    [incident] = events(run_dir, "incident")
    assert [incident[key] for key in ("cause", "kind", "rank", "node")] == ["hang", "device", 0, stuck["node"]]
    assert "stuck in a kernel" in incident["evidence"] and restart["step"] > 0
    assert (restart["workers"][0]["node"] != stuck["node"]) == bool(spares)


def test_a_run_that_is_too_large_for_its_gpus_finishes_with_the_overrides_that_it_was_given(tmp_path):
    ramp = "train.global_batch=[{from_tokens: 0, batch: 2}, {from_tokens: 512, batch: 256}]"
    words = ("train", write_tiny_run(tmp_path), *ON_A_GPU, "train.steps=5", "data.seq_len=64", ramp)
    words += ("train.micro_batch=128",)
    environment = emulated_cuda.environment(devices=2, memory=24 * 2**20)
    failed = phalanx(*words, status=1, env=environment)
    [incident] = events(tmp_path / "run", "incident")
    assert incident["kind"] == "device memory" and "node" not in incident
    assert len(events(tmp_path / "run", "start")) == 1
    assert failed.stderr.count("error: ") == 1 and "Traceback" not in failed.stderr
    phalanx(*words, *shlex.split(failed.stderr.splitlines()[-1]), env=environment)
    assert list_checkpoints(tmp_path / "run")[0].step == 5

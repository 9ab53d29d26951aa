"""`phalanx verify`, `phalanx doctor`, `phalanx.shard` and `scripts/emulate` on the emulated device."""

import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from support import warm
from support.command import TINY_MODEL, write_tiny_run
from support.ranks import run_ranks
from torch import nn

import phalanx

EMULATE = Path(__file__).parents[2] / "scripts" / "emulate"
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}


def test_verify_passes_a_layout(emulated, tmp_path):
    run_file = write_tiny_run(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps(TINY_MODEL | EXPERTS))
    layout = "layout={pp: 2, cp: 2, ep: 2}"
    answer = json.loads(emulated(warm.phalanx, "verify", run_file, layout, "train.device=cuda", "--json").stdout)
    assert (answer["status"], answer["device"]) == ("passed", "cuda")


def doctor_at_toy_sizes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("phalanx.tools.doctor.attention.GPU_SIZES", ((64,), (16,), 2))
        for name in ("GPU_LARGE_WORDS", "GPU_MESSAGE_BYTES"):
            patch.setattr(f"phalanx.tools.doctor.worker.{name}", 2**14)
        return json.loads(warm.phalanx("doctor", "--seconds", 1, "--json").stdout)


def test_doctor_passes_the_node_and_measures_its_links(emulated, tmp_path):
    found = emulated(doctor_at_toy_sizes, devices=2, variables={"XDG_CACHE_HOME": str(tmp_path)})
    assert (found["status"], found["faults"], found["ranks"]) == ("passed", [], 2)
    assert "H100" in found["device"] and found["hardware"]["node_link"]["bandwidth"] > 0


def own_loop(sources, device, settings=None):
    """Two steps of two micro-batches from each source of data. Returns the weights."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(3)))
    if settings:
        phalanx.shard(model, **settings)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    for step in range(2):
        for turn in range(2):
            for source in sources:
                generator = torch.Generator().manual_seed(100 * step + 10 * turn + source)
                inputs = torch.randn(4, 6, generator=generator).to(device)
                with model.no_sync() if settings and turn == 0 else nullcontext():
                    (model(inputs).float().square().mean() / len(sources)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()
    return phalanx.full_state_dict(model) if settings else dict(model.state_dict())


def own_loops_on_rank(rank, all_settings):
    weights = [own_loop([rank], "cuda", settings) for settings in all_settings]
    assert torch.cuda.max_memory_allocated() > 0
    return [{name: values.numpy() for name, values in each.items()} for each in weights]


def test_shard_trains_as_one_cpu_does(emulated):
    all_settings = [
        *({"zero": zero} for zero in range(4)),
        *({"zero": 3, "replicas": 2}, {"zero": 2, "offload": True}, {"zero": 3, "bf16": True}),
    ]
    found = emulated(run_ranks, 4, own_loops_on_rank, all_settings, device="cuda")[0]
    expected = own_loop(range(4), "cpu")
    for settings, weights in zip(all_settings, found, strict=True):
        for name, values in expected.items():
            tolerance = 5e-3 if settings.get("bf16") else 1e-6
            assert weights[name] == pytest.approx(values.numpy(), abs=tolerance), (settings, name)


def test_the_script_gives_a_command_the_device():
    program = "import torch; print(torch.ones(2, device='cuda:7').sum())"
    ended = subprocess.run([sys.executable, EMULATE, sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.stdout == "tensor(2., device='cuda:7')\n", ended.stderr

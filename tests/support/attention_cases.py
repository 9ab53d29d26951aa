"""Holds the cases of choosing and using an attention kernel, all on one pair of CUDA ranks, since ranks are slow to
start.
"""

import os
import sys
from dataclasses import replace
from datetime import timedelta
from unittest.mock import patch

import torch
from support import flash_attn_3, warm
from support.engines import batch_of, make_job
from support.models import write_config

from phalanx.distributed.device import join_ranks
from phalanx.distributed.mesh import build_mesh
from phalanx.errors import InputError
from phalanx.model.initialize import initialise
from phalanx.runtime.process.launch import launch
from phalanx.spec.config.run import TrainSettings
from phalanx.tools.doctor import attention as doctor
from phalanx.train.autotune.attention import settle_attention
from phalanx.train.autotune.device import choose_precision
from phalanx.train.engine import Engine

LATENT = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "num_hidden_layers": 1}


def run_cases(folder, rank_context):
    device, _ = join_ranks(rank_context, timedelta(seconds=200), TrainSettings(compile=False))
    model = write_config(folder / f"model-{rank_context.rank}", "deepseek_v3", **LATENT, num_attention_heads=2)

    def job_in(run, layout=None, data=None, **train):
        job = make_job(model, layout or {"dp": 2}, data=data or {}, train={"precision": "bf16", **train})
        (folder / run).mkdir(exist_ok=True)
        return replace(job, run=job.run.model_copy(update={"run_dir": folder / run}))

    def settle(run, fault="none", installed=True, compiled=False, **settings):
        """Settles the attention kernel, and returns what was reported. Only rank 1 has the fault, or lacks
        FlashAttention-3.
        """
        events, before = {}, flash_attn_3.calls["forward"]
        module = flash_attn_3 if installed or rank_context.rank == 0 else None
        noting = replace(rank_context, report=lambda event, **fields: events.update({event: fields}))
        sys.modules["flash_attn_interface"] = module
        os.environ.update(FA3_FAULT=fault, FA3_FAULT_RANK="1")
        try:
            kernel = settle_attention(job_in(run, **settings), device, compiled, noting).run.train.attention
        except InputError as error:
            return {"refused": str(error)}
        return {**events["attention"], "kernel": kernel, "calls": flash_attn_3.calls["forward"] - before}

    def gradient(kernel, recompute="none", compiled=False):
        job, before = job_in("engine", {"dp": 2, "recompute": recompute}, attention=kernel), dict(flash_attn_3.calls)
        engine = Engine(job, build_mesh(job.layout, device), choose_precision(job.run.train, device), compiled)
        initialise(job.shape, 0, engine.state.weights())
        engine.gradients(batch_of(engine, 0))
        calls = [flash_attn_3.calls[name] - before[name] for name in ("forward", "backward")]
        return torch.cat([tensor_shard.data.flatten().cpu() for tensor_shard in engine.gradient_tensor_shards()]), calls

    # Exact numerics ignore times, so that these choices do not depend on the machine's load.
    results = {
        "new": settle("a", numerics="exact"),
        "resumed": settle("a", layout={"tp": 2}),
        "lost": settle("a", installed=False),
        "renamed": settle("a", installed=False, attention="sdpa"),
        "after renaming": settle("a"),
        "not everywhere": settle("b", installed=False),
        "unrepeatable": settle("c", "unrepeatable"),
        "slow": settle("d", "slow"),
        "named and wrong": settle("e", "gradient", attention="fa3"),
        "named in fp32": settle("e", attention="fa3", precision="fp32"),
        "named under a mask": settle("e", attention="fa3", data={"document_mask": True}),
        "masked": settle("f", data={"document_mask": True}),
        "named flex": settle("g", attention="flex"),
    }
    with patch("phalanx.train.autotune.attention.list_checkpoints", return_value=["a checkpoint"]):
        results["older"] = settle("h")

    torch.use_deterministic_algorithms(False)
    results["fast"] = settle("i", "unrepeatable", compiled=True, numerics="fast")
    torch.use_deterministic_algorithms(True)

    expected, _ = gradient("sdpa")
    for name, arguments in {"flex": ("flex",), "fa3": ("fa3", "full", True)}.items():
        found, calls = gradient(*arguments)
        results[f"gradient on {name}"] = {"error": float((found - expected).norm() / expected.norm()), "calls": calls}

    with patch.object(doctor, "GPU_SIZES", ((13,), (16,), 2)):
        tasks, notes = doctor.attention_tasks("bf16", device)
    repeats = {f"{case.kernel} {case.deterministic}": all(map(torch.equal, call(), call())) for case, _, call in tasks}
    return results | {"doctor": {"repeats": repeats, "notes": notes}}


def results_by_rank(folder):
    with warm.forked_servers():
        return launch(2, "support.attention_cases:run_cases", folder, device_type="cuda")


def phalanx_with_fa3(*words, status=0):
    with patch.dict(sys.modules, flash_attn_interface=flash_attn_3):
        return warm.phalanx(*words, status=status)

"""AdaGC, SPAM and the z-loss in the real engine: against their formulas, across layouts, and across resumes."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import published
from support.engines import (
    LR,
    assemble,
    assert_same_training,
    assert_tensors_close,
    batch_of,
    frozen,
    make_job,
    new_engine,
    take_steps,
    tokens_of,
)
from support.metadata import metadata, snapshot_metadata
from support.models import write_config
from support.oracle import load_model, logical, save_random_model
from support.ranks import run_ranks

from phalanx.checkpoint.async_save import AsyncCheckpointWriter
from phalanx.checkpoint.directory import list_checkpoints
from phalanx.checkpoint.load import load
from phalanx.checkpoint.resume import DamagedSnapshot
from phalanx.checkpoint.snapshot_loader import SnapshotLoader
from phalanx.checkpoint.snapshots import SnapshotManager
from phalanx.distributed.shards import TensorShard
from phalanx.runtime.process.host_memory import anonymous_memory
from phalanx.runtime.protocol import CompleteSnapshot

SPAM = {"period": 3, "warmup_steps": 2, "threshold": 30.0, "grace_steps": 1}
BOTH = {"name": "spam", "clip": "adagc", "spam": SPAM, "adagc": {"warmup_steps": 1}, "z_loss": 0.01}


def alone(work):
    return run_ranks(1, lambda rank: work())[0]


def step(engine, number):
    engine.apply(engine.gradients(batch_of(engine, number)), LR)


def state_of(engine):
    return assemble([frozen(engine.state.tensor_shards())])


def bits(state):
    return {name: values.tobytes() for name, values in state.items()}


def test_the_engine_follows_the_published_rules_with_a_threshold_for_each_expert(tmp_path):
    # So few tokens that some experts are idle in the warm-up, and busy later.
    model = write_config(tmp_path, "mixtral", num_local_experts=12)
    job = make_job(model, optimizer=BOTH, data={"seq_len": 3}, train={"steps": 7, "global_batch": 1, "micro_batch": 1})
    expected, outcome, gamma = alone(lambda: state_of(new_engine(job))), take_steps(job), {}
    for number, grads in enumerate(outcome.gradients, 1):
        for name, grad in published.adagc(grads, gamma, number, warmup_steps=1).items():
            keys = [f"{kind}/{name}" for kind in ("weights", "exp_avg", "exp_avg_sq")]
            w, m, v = map(expected.get, keys)
            adam = {"lr": LR, "betas": (0.9, 0.95), "eps": 1e-4, "weight_decay": 0.1 * (w.ndim > 1)}
            expected.update(zip(keys, published.spam(w, grad, m, v, number, **adam, **SPAM), strict=True))
    assert any(not outcome.gradients[0][name].any() for name in gamma)
    expected = {name: values for name, values in expected.items() if not name.startswith(("optimizer", "routing"))}
    expected["optimizer/adagc/gamma"] = np.array([gamma.get(name, 0) for name in sorted(grads)])
    assert_tensors_close({name: outcome.state[name] for name in expected}, expected, 1e-12)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen2", {"dp": 2, "tp": 2, "pp": 2, "schedule": "gpipe"}),
        ("qwen3", {"tp": 2, "cp": 2, "offload": "optimizer+gradients"}),
        ("qwen3_moe", {"dp": 4, "ep": 2, "replicas": 2, "offload": "parameters"}),
    ],
)
def test_every_layout_trains_as_one_device_does(tmp_path, family, layout):
    model, sections = write_config(tmp_path, family), {"optimizer": BOTH, "train": {"steps": 3}}
    assert_same_training(take_steps(make_job(model, layout, **sections)), take_steps(make_job(model, **sections)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_exact_numerics_give_the_same_bits_on_any_number_of_data_ranks(tmp_path, precision):
    model = write_config(tmp_path, "mixtral")
    sections = {"optimizer": BOTH, "train": {"steps": 3, "numerics": "exact", "precision": precision}}
    one, three = (take_steps(make_job(model, {"dp": dp}, **sections)) for dp in (1, 3))
    assert bits(one.state) == bits(three.state)
    gamma = {}
    for number, grads in enumerate(one.gradients, 1):
        published.adagc(grads, gamma, number, warmup_steps=1)
    np.testing.assert_allclose(one.state["optimizer/adagc/gamma"], [gamma[name] for name in sorted(gamma)], rtol=1e-5)


def test_the_z_loss_is_in_the_gradient_and_not_in_the_loss(tmp_path):
    model = save_random_model(write_config(tmp_path, "llama"))
    layout = {"tp": 2, "pp": 2, "schedule": "gpipe"}
    job = make_job(model, layout, weights={"init": "pretrained"}, optimizer={"z_loss": 0.1})

    def work(rank):
        engine = new_engine(job)
        device_metrics = engine.gradients(batch := batch_of(engine, 0))
        grads = frozen(engine.gradient_tensor_shards())
        held_out = engine.infer(batch.micro_batches, "loss", 1 / batch.tokens)
        return [float(each) for each in (device_metrics.loss, device_metrics.z_loss, held_out)], grads

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("phalanx.model.loss.loss_chunk_tokens", lambda *_, **__: 5)
        figures, grads = zip(*run_ranks(4, work), strict=True)
    oracle, tokens = load_model(model), torch.from_numpy(tokens_of(job, 0))
    logits = oracle(tokens[:, :-1]).logits.flatten(0, 1)
    loss, penalty = F.cross_entropy(logits, tokens[:, 1:].flatten()), 0.1 * logits.logsumexp(1).square().mean()
    (loss + penalty).backward()
    np.testing.assert_allclose(figures, [[loss.item(), penalty.item(), loss.item()]] * 4, rtol=1e-6)
    assert_tensors_close(assemble(grads), logical(oracle, lambda parameter: parameter.grad), 2e-4)


def resumed(model, run_dir, legs):
    """Takes a step with each layout and optimizer, from the checkpoint of the one before. Returns each state."""

    def leg(rank, job, number):
        engine = new_engine(job)
        if number:
            for tensor_shard in engine.state.tensor_shards():
                tensor_shard.data.fill_(math.nan)
            load(list_checkpoints(run_dir)[0], engine.state.tensor_shards())
        step(engine, number)
        saver = AsyncCheckpointWriter(
            run_dir, rank, job.layout.ranks, dist.distributed_c10d._get_default_store(), keep=1
        )
        saver.save(number + 1, engine.state.tensor_shards(), metadata())
        saver.wait()
        return frozen(engine.state.tensor_shards())

    jobs = [make_job(model, layout, optimizer=optimizer) for layout, optimizer in legs]
    return [assemble(run_ranks(job.layout.ranks, leg, job, number)) for number, job in enumerate(jobs)]


def test_the_state_survives_a_change_of_layout_at_every_step(tmp_path):
    model = write_config(tmp_path / "model", "mixtral")
    states = resumed(model, tmp_path, [(layout, BOTH) for layout in ({"ep": 2}, {"pp": 2}, {"tp": 2}, {})])
    assert_tensors_close(states[-1], take_steps(make_job(model, optimizer=BOTH, train={"steps": 4})).state, 1e-10)


def test_a_resumed_run_may_change_its_methods(tmp_path):
    states = resumed(write_config(tmp_path / "model", "llama"), tmp_path, [({}, each) for each in ({}, BOTH, BOTH, {})])
    assert all(np.isfinite(values).all() for state in states for values in state.values())
    assert [state.get("optimizer/adagc/steps") for state in states] == [None, 1, 2, None]
    # SPAM emptied the moments in step 3, so AdamW must correct them as two steps old.
    assert [state["optimizer/updates"] for state in states] == [1, 2, 1, 2]


def test_a_snapshot_may_lack_an_optional_tensor_but_no_part_of_one():
    slots = tuple(anonymous_memory("slot") for _ in range(2))
    agent_resources = SimpleNamespace(snapshot_fds=slots, start=SimpleNamespace(generation=1), fence=None)
    saved = [TensorShard("kept", (3,), (0,), torch.arange(3.0)), TensorShard("half", (4,), (0,), torch.ones(2))]
    snapshots = SnapshotManager(saved, agent_resources, 0, 1, print)
    snapshots.take(5, snapshot_metadata(tokens=9))
    snapshots._sealing.join()
    loader = SnapshotLoader(CompleteSnapshot(generation=1, step=5, ranks=1, holders={0: []}), agent_resources)
    kept, new, half = (
        TensorShard(name, (size,), (0,), torch.full((size,), 7.0), optional=True)
        for name, size in (("kept", 3), ("new", 2), ("half", 4))
    )
    assert loader.fill([kept, new], 0, 1) == snapshot_metadata(tokens=9)
    assert (kept.data.tolist(), new.data.tolist()) == ([0, 1, 2], [0, 0])
    for tensor_shard in (half, replace(new, optional=False)):
        with pytest.raises(DamagedSnapshot, match=tensor_shard.name):
            loader.fill([tensor_shard], 0, 1)


def test_a_bad_step_changes_nothing_and_a_reset_only_what_it_should(tmp_path):
    def work():
        engine = new_engine(make_job(write_config(tmp_path, "mixtral"), optimizer=BOTH))
        for number in range(5):
            step(engine, number)
        before = state_of(engine)
        device_metrics = engine.gradients(batch_of(engine, 5))
        engine.shards[0].grad.fill_(math.nan)
        engine.apply(replace(device_metrics, grad_norm=device_metrics.grad_norm * math.nan, sequences=1), LR)
        assert bits(state_of(engine)) == bits(before)
        engine.state.reset_moments()
        for name, values in state_of(engine).items():
            kept = name.startswith(("weights/", "routing/", "optimizer/adagc/"))
            np.testing.assert_array_equal(values, before[name] * kept, name)
        engine.state.forget_updates()
        assert not any(values.any() for name, values in state_of(engine).items() if not name.startswith("weights/"))

    alone(work)


def test_a_smaller_batch_or_other_data_restarts_the_warm_up_and_a_larger_batch_does_not(tmp_path):
    def work():
        engine, ages = None, []
        changes = [(4, {}), (6, {}), (2, {}), (2, {"train": "moved/unused"}), (2, {"train": "other"}), (2, {})]
        for sequences, data in [*changes, (2, {"seq_len": 20})]:
            job = make_job(model, optimizer=BOTH, data=data, train={"global_batch": sequences})
            before, engine = engine, new_engine(job)
            for new, old in zip(
                engine.state.tensor_shards(), before.state.tensor_shards() if before else [], strict=False
            ):
                new.data.copy_(old.data)
            step(engine, 0)
            ages.append(state_of(engine)["optimizer/adagc/steps"].item())
        return ages

    model = write_config(tmp_path, "llama")
    assert alone(work) == [1, 2, 1, 2, 1, 1, 1]

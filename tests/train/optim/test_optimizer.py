"""An optimizer with one state, whose update needs whole matrices, under every way in which a matrix is split."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from support.engines import (
    LR,
    assemble,
    assert_same_training,
    assert_tensors_close,
    batch_of,
    frozen,
    make_job,
    new_engine,
    shuffle_every_step,
    take_steps,
)
from support.metadata import metadata
from support.models import write_config
from support.ranks import run_ranks

from phalanx.checkpoint.async_save import AsyncCheckpointWriter
from phalanx.checkpoint.directory import list_checkpoints
from phalanx.checkpoint.load import load
from phalanx.plan.memory.estimate import estimate_memory
from phalanx.plan.workload import Workload
from phalanx.spec.optimizer_state import DECLARATIONS, ParameterState, state_names, states_per_weight
from phalanx.train.optim.optimizer import Optimizer, on_weights_device
from phalanx.train.optim.state import OPTIMIZERS

MOMENTUM = 0.9


def direction(matrix):
    """Every element of this depends on every element of the matrix."""
    matrix = matrix / (1e-3 + (matrix**2).sum() ** 0.5)
    return matrix + matrix @ matrix.T @ matrix


class MatrixMomentum(Optimizer):
    """Vectors take plain gradient steps, and have no state."""

    def step(self, grads, norm, lr):
        self.updates += 1
        for shard, weight, grad, state in on_weights_device(self.shard_tensors(grads)):
            if not self.declared(shard).elementwise:
                matrices = self.whole_matrices(shard, state["momentum"].mul_(MOMENTUM).add_(grad))
                shard.copy_own_part(grad, {name: direction(matrix) for name, matrix in matrices.items()})
            weight.sub_(lr * grad)


def declare(parameter):
    return ParameterState(("momentum",), elementwise=False) if len(parameter.shape) == 2 else ParameterState(())


@pytest.fixture(autouse=True)
def in_place_of_adamw(monkeypatch):
    monkeypatch.setitem(DECLARATIONS, "adamw", declare)
    monkeypatch.setitem(OPTIMIZERS, "adamw", MatrixMomentum)


def first_state(job):
    return assemble(run_ranks(1, lambda rank: frozen(new_engine(job).state.tensor_shards())))


def weights_and_momentum(state):
    return {name: values for name, values in state.items() if name.startswith(("weights/", "momentum/"))}


@pytest.mark.parametrize(
    ("family", "config", "layout", "moe"),
    [
        ("qwen2", {}, {"dp": 3, "zero": 3, "tp": 2}, {}),
        ("llama", {"num_key_value_heads": 1}, {"tp": 2, "pp": 2, "schedule": "gpipe"}, {}),
        ("mixtral", {}, {"dp": 2, "tp": 2, "zero": 3, "ep": 2}, {"placement": "affinity"}),
        ("mixtral", {}, {"dp": 4, "zero": 3, "ep": 2}, {"placement": "balanced"}),
    ],
)
def test_every_layout_takes_the_steps_of_one_device_and_of_the_formula(tmp_path, family, config, layout, moe):
    model = write_config(tmp_path, family, **config)
    outcome = take_steps(make_job(model, layout, moe=moe), tamper=shuffle_every_step)
    outcome.state = {name: values for name, values in outcome.state.items() if not name.startswith("placement/")}
    assert_same_training(outcome, take_steps(make_job(model)))

    expected = {name: each for name, each in first_state(make_job(model)).items() if name.startswith("weights/")}
    for grads in outcome.gradients:
        for name, grad in grads.items():
            if grad.ndim == 2:
                expected[f"momentum/{name}"] = MOMENTUM * expected.get(f"momentum/{name}", 0) + grad
                grad = direction(expected[f"momentum/{name}"])
            expected[f"weights/{name}"] -= LR * grad
    assert_tensors_close(weights_and_momentum(outcome.state), expected, 1e-12)


def test_its_state_is_saved_and_loaded_on_another_layout(tmp_path):
    def step(rank, job, number):
        engine = new_engine(job)
        if number:
            engine.load(partial(load, list_checkpoints(tmp_path)[0]))
        engine.apply(engine.gradients(batch_of(engine, number)), LR)
        writer = AsyncCheckpointWriter(tmp_path, rank, 2, dist.FileStore(f"{tmp_path}/store-{number}", 2), keep=1)
        writer.save(number + 1, engine.state.tensor_shards(), metadata())
        writer.wait()
        return frozen(engine.state.tensor_shards())

    model = write_config(tmp_path / "model", "llama")
    run_ranks(2, step, make_job(model, {"tp": 2}), 0)
    resumed = assemble(run_ranks(2, step, make_job(model, {"dp": 2}), 1))
    assert_tensors_close(resumed, take_steps(make_job(model)).state, 1e-10)


def test_the_planner_counts_the_state_that_the_engine_holds(tmp_path):
    job = make_job(write_config(tmp_path, "mixtral"))
    held = weights_and_momentum(first_state(job))
    workload = Workload(job.shape, 13, 5, "fp64", optimizer_states=states_per_weight(job.run.optimizer, job.shape))
    planned = estimate_memory(workload, job.layout, 2, on_cpu=True)
    assert state_names(job.run.optimizer, job.shape) == ["momentum"]
    assert planned.snapshot == sum(values.nbytes for values in held.values())
    assert planned.optimizer == sum(values.nbytes for name, values in held.items() if name.startswith("momentum/"))


def test_a_declaration_that_the_optimizer_or_the_fusing_contradicts_is_an_error(tmp_path, monkeypatch):
    def work(rank):
        engine = new_engine(job)
        norm = next(shard for shard in engine.shards if shard.weight.ndim == 1)
        with pytest.raises(ValueError, match="elementwise"):
            engine.state.optimizer.whole_matrices(norm, torch.zeros_like(norm.weight))
        monkeypatch.setitem(DECLARATIONS, "adamw", lambda parameter: ParameterState((parameter.name,)))
        with pytest.raises(ValueError, match="different state for parameters fused into qkv"):
            new_engine(job)

    job = make_job(write_config(tmp_path, "llama"))
    run_ranks(1, work)

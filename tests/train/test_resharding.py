"""A checkpoint resumes on any layout, and evaluation gives one device's answer on any layout."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.command import events, write_tiny_run
from support.engines import (
    LR,
    assemble,
    assert_tensors_close,
    batch_of,
    frozen,
    make_job,
    new_engine,
    take_steps,
    tokens_of,
)
from support.metadata import metadata
from support.models import write_config
from support.oracle import load_model, save_random_model
from support.ranks import run_ranks
from support.warm import phalanx

from phalanx.checkpoint.async_save import AsyncCheckpointWriter, SaveSucceeded
from phalanx.checkpoint.directory import list_checkpoints
from phalanx.checkpoint.load import load
from phalanx.data.corpus import open_corpus
from phalanx.data.stream import Samples
from phalanx.spec.config.load import load_run
from phalanx.spec.job import resolve_job
from phalanx.train.evaluate import validation_loss
from phalanx.train.sample import next_token_logits

PROMPTS = [[5], [7, 3, 9, 50, 11, 4, 100]]


def spell(value):
    if isinstance(value, list):
        return " to ".join(map(spell, value))
    return ",".join(f"{key}={each}" for key, each in value.items()) if isinstance(value, dict) else value


def relay(model, run_dir, layouts, **sections):
    """Takes one step on each layout, each from the checkpoint of the one before. Returns losses and the last state."""

    def leg(rank, job, step):
        engine = new_engine(job)
        if step:
            # Whatever the checkpoint failed to fill would spread.
            for tensor_shard in engine.state.tensor_shards():
                tensor_shard.data.fill_(math.nan if tensor_shard.data.is_floating_point() else -1)
            load(list_checkpoints(run_dir)[0], engine.state.tensor_shards())
        device_metrics = engine.gradients(batch_of(engine, step))
        engine.apply(device_metrics, LR)
        saver = AsyncCheckpointWriter(
            run_dir, rank, job.layout.ranks, dist.distributed_c10d._get_default_store(), keep=1
        )
        saver.save(step + 1, engine.state.tensor_shards(), metadata())
        assert [type(outcome) for outcome in saver.wait()] == ([] if rank else [SaveSucceeded])
        return float(device_metrics.loss), frozen(engine.state.tensor_shards())

    losses = []
    for step, layout in enumerate(layouts):
        job = make_job(model, layout, **sections)
        results = run_ranks(job.layout.ranks, leg, job, step)
        losses.append(results[0][0])
    return losses, assemble(tensor_shards for _, tensor_shards in results)


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("llama", [{"tp": 2}, {"pp": 2}, {"dp": 4, "replicas": 2}, {"cp": 2, "zero": 1}]),
        # Tied embeddings, and at tp 3 copied KV heads.
        ("qwen2", [{"pp": 2, "schedule": "dualpipe"}, {"tp": 3}, {"pp": 2, "dp": 2}, {}]),
        ("qwen3", [{"dp": 3}, {"tp": 2, "dp": 2}, {"pp": 2, "schedule": "zero-bubble"}]),
        ("qwen3_moe", [{"ep": 2, "tp": 2}, {"ep": 3, "zero": 0}, {"ep": 2, "cp": 2, "pp": 2}, {"dp": 2}]),
        ("deepseek_v3", [{"pp": 2, "schedule": "interleaved"}, {"ep": 2, "tp": 2}, {"pp": 2, "schedule": "gpipe"}]),
    ],
    ids=spell,
)
def test_a_run_that_changes_layout_at_every_step_is_an_undisturbed_one(tmp_path, family, layouts):
    model = write_config(tmp_path / "model", family)
    # With the previous step's balance, the experts' load is state that must be carried too.
    sections = {"train": {"steps": len(layouts)}, "moe": {"balance": "previous-step"} if "moe" in family else {}}
    losses, state = relay(model, tmp_path, layouts, **sections)
    undisturbed = take_steps(make_job(model, **sections))
    assert losses == pytest.approx(undisturbed.losses, rel=1e-10)
    assert_tensors_close(state, undisturbed.state, 1e-10)


@pytest.mark.parametrize(
    ("family", "precision", "others"),
    [("qwen3_moe", "fp32", {}), ("deepseek_v3", "bf16", {}), ("qwen2", "bf16", {"pp": 2})],
)
def test_exact_numerics_keep_the_bits_across_resumes_at_other_sizes(tmp_path, family, precision, others):
    model = write_config(tmp_path / "model", family)
    train = {"numerics": "exact", "precision": precision, "steps": 3, "global_batch": 11}
    layouts = [others | sizes for sizes in ({"dp": 2, "zero": 3}, {"dp": 3, "zero": 1}, {"dp": 2, "zero": 0})]
    losses, state = relay(model, tmp_path, layouts, train=train)
    undisturbed = take_steps(make_job(model, others, train=train))
    assert losses == undisturbed.losses
    assert {name: values.tobytes() for name, values in state.items()} == {
        name: values.tobytes() for name, values in undisturbed.state.items()
    }


class HeldOut:
    """Validation data of a size that fills neither a batch nor a micro-batch."""

    def __init__(self, job):
        self.tokens = np.concatenate([tokens_of(job, 50), tokens_of(job, 51)])[:7]

    def __len__(self):
        return len(self.tokens)

    def read(self, rows):
        return Samples(self.tokens[list(rows)], None)


def evaluate_between_steps(model, layout):
    """Returns each rank's validation losses and logits, before each of two steps, and the last state."""

    def work(rank):
        engine, answers = new_engine(job), []
        for step in range(job.timeline.total_steps):
            answers.append([validation_loss(engine, HeldOut(job))])
            answers += [next_token_logits(engine, prompt).numpy() for prompt in PROMPTS]
            engine.release()
            engine.apply(engine.gradients(batch_of(engine, step)), LR)
        return np.concatenate(answers), frozen(engine.state.tensor_shards())

    job = make_job(model, layout, weights={"init": "pretrained"})
    answers, tensor_shards = zip(*run_ranks(job.layout.ranks, work), strict=True)
    return answers, assemble(tensor_shards)


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    """A tied model with experts and a window, one device's answers for it, and its state if it is never evaluated."""
    changes = {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 4}
    model = save_random_model(write_config(tmp_path_factory.mktemp("model"), "qwen3_moe", **changes))
    (answers,), _ = evaluate_between_steps(model, {})
    return model, answers, take_steps(make_job(model, weights={"init": "pretrained"})).state


@torch.no_grad()
def test_one_device_evaluates_as_transformers_does(one_device):
    model, answers, _ = one_device
    oracle, tokens = load_model(model), torch.from_numpy(HeldOut(make_job(model)).tokens)
    loss = F.cross_entropy(oracle(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())
    expected = torch.cat([loss[None], *(oracle(torch.tensor([prompt])).logits[0, -1] for prompt in PROMPTS)])
    np.testing.assert_allclose(answers[: len(expected)], expected, atol=1e-4)


@pytest.mark.parametrize(
    "layout",
    [
        {"dp": 3, "zero": 1},
        {"dp": 4, "replicas": 2, "ep": 2},
        {"tp": 3},
        {"cp": 2, "tp": 2, "recompute": "full"},
        *({"pp": 2, "schedule": name} for name in ("gpipe", "1f1b", "interleaved", "zero-bubble", "dualpipe")),
        {"pp": 3, "dp": 2, "ep": 2},
    ],
    ids=spell,
)
def test_evaluation_is_one_devices_and_leaves_training_undisturbed(one_device, layout):
    model, expected, never_evaluated = one_device
    answers, state = evaluate_between_steps(model, layout)
    for of_rank in answers:
        np.testing.assert_allclose(of_rank, expected, rtol=0, atol=1e-10)
    assert_tensors_close(state, never_evaluated, 1e-10)


def test_the_command_stacks_axes_and_exports_the_model_that_it_evaluated(tmp_path):
    run_file = write_tiny_run(tmp_path)
    settings = ["layout.dp=1", "layout.tp=2", "layout.cp=2", "layout.pp=2", "train.micro_batch=2", "train.steps=6"]
    settings += ["data.validation=0.005", "train.eval_every=3"]
    phalanx("train", run_file, *settings)
    phalanx("export", tmp_path / "run", "--out", tmp_path / "out")

    validation = open_corpus(resolve_job(load_run(run_file, settings)), None).validation
    tokens = torch.from_numpy(validation.read(range(len(validation))).tokens)
    logits = load_model(tmp_path / "out")(tokens[:, :-1]).logits
    early, last = events(tmp_path / "run", "eval")
    assert len(events(tmp_path / "run", "start")[0]["workers"]) == 8
    assert last["loss"] < early["loss"]
    assert F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).item() == pytest.approx(last["loss"], 1e-5)

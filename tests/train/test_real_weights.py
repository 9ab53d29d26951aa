"""SmolLM2-135M from the model hub, on real text, against `transformers`."""

import argparse
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.command import events
from support.engines import make_job, new_engine
from support.outside import hub_folder
from support.ranks import run_ranks
from support.warm import phalanx
from transformers import AutoModelForCausalLM, AutoTokenizer

from phalanx.data.corpus import open_corpus
from phalanx.data.stream import Samples
from phalanx.spec.config.load import load_run
from phalanx.spec.job import resolve_job
from phalanx.train.batch import read_batch

TEXT = argparse.__doc__
RUN = """\
run_dir: run
model: {source: HuggingFaceTB/SmolLM2-135M, init: pretrained}
data: {train: text.txt, validation: held.txt, seq_len: 24}
train: {steps: 2, global_batch: 4, precision: fp32, compile: false, device: cpu, sample_tokens: 0}
optimizer: {lr: 2e-4, warmup_steps: 0}
layout: {dp: 2, zero: 1}
checkpoint: {snapshots: false}
"""


def loss_of(model, tokens):
    tokens = torch.from_numpy(tokens)
    return F.cross_entropy(model(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())


def validation_tokens(folder, *overrides):
    validation = open_corpus(resolve_job(load_run(folder / "run.yaml", overrides)), None).validation
    return validation.read(range(len(validation))).tokens


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """A folder with a run file whose whole data is one batch; that batch; and its loss and gradient norm."""
    weights, folder = hub_folder(), tmp_path_factory.mktemp("smol")
    tokenizer = AutoTokenizer.from_pretrained(weights)
    (folder / "text.txt").write_text(tokenizer.decode(tokenizer.encode(TEXT)[:108]))
    (folder / "run.yaml").write_text(RUN)
    (folder / "held.txt").write_text(tokenizer.decode(tokenizer.encode(TEXT)[200:308]))
    tokens = validation_tokens(folder, "data.train=held.txt", "data.validation=text.txt")
    assert tokens.shape == (4, 25) and tokens[0].tolist() == tokenizer.encode(TEXT)[:25]

    model = AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32)
    (loss := loss_of(model, tokens)).backward()
    assert loss < 5, "a model with wrong weights could not read English"
    norm = np.sqrt(sum(weight.grad.double().square().sum().item() for weight in model.parameters()))
    yield folder, tokens, loss.item(), norm
    shutil.rmtree(folder)  # pytest would keep these 2 GB


@pytest.mark.parametrize("layout", [{"tp": 3}, {"pp": 2, "cp": 2}], ids=str)
def test_split_it_gives_the_loss_and_the_gradient_norm(sample, layout):
    _, tokens, *expected = sample
    sizes = {"data": {"seq_len": 24}, "train": {"precision": "fp32", "global_batch": 4}}
    job = make_job(hub_folder(), layout, weights={"init": "pretrained"}, **sizes)

    def work(rank):
        engine = new_engine(job)
        device_metrics = engine.gradients(
            read_batch(lambda rows: Samples(tokens[list(rows)], None), 4, job, engine.mesh)
        )
        return [float(device_metrics.loss), float(device_metrics.grad_norm)]

    loss, norm = run_ranks(job.layout.ranks, work)[0]
    assert (loss, norm) == (pytest.approx(expected[0], rel=1e-5), pytest.approx(expected[1], rel=1e-3))


@torch.no_grad()
def test_it_trains_on_from_that_loss_and_exports(sample):
    folder, tokens, expected, _ = sample
    phalanx("train", folder / "run.yaml")
    phalanx("export", folder / "run", "--out", folder / "out")

    (evaluated,) = events(folder / "run", "eval")
    assert events(folder / "run", "step")[0]["loss"] == pytest.approx(expected, rel=1e-5)
    exported = AutoModelForCausalLM.from_pretrained(folder / "out")
    assert loss_of(exported, tokens).item() < 0.9 * expected
    assert loss_of(exported, validation_tokens(folder)).item() == pytest.approx(evaluated["loss"], rel=1e-4)
    assert AutoTokenizer.from_pretrained(folder / "out").encode(TEXT)[:25] == tokens[0].tolist()

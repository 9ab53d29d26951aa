"""`phalanx.shard` under a user's own loop trains as one device does."""

import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.command import running
from support.models import write_config
from support.ranks import run_ranks
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, Qwen2ForCausalLM

import phalanx
from phalanx.distributed import fsdp as zero_stages
from phalanx.distributed.collectives import reduce_scatter_into
from phalanx.errors import InputError

EXAMPLE = Path(__file__).parents[3] / "examples" / "own_loop.py"
TURNS = 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.common, self.rare, self.never = (nn.Linear(5, 5) for _ in range(3))
        self.gate = nn.Parameter(torch.rand(()))

    def forward(self, hidden, rare):
        assert self.gate.ndim == 0
        hidden = hidden + self.gate * self.common(hidden).tanh()
        return hidden + self.rare(hidden) if rare else hidden


class Awkward(nn.Module):
    """Tied, shared, frozen, scalar and unused parameters, a random buffer, and a block that runs twice."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 5), nn.Linear(5, 11)
        self.blocks = nn.ModuleList(Block() for _ in range(5))
        self.head.weight = self.embedding.weight
        self.blocks[1].common.weight = self.blocks[0].common.weight
        self.blocks[2].common.bias.requires_grad_(False)
        self.scale = nn.Parameter(torch.rand(()))
        self.register_buffer("shift", torch.randn(5))

    def forward(self, tokens, source, turn):
        hidden = self.embedding(tokens) + self.shift
        for block in (*self.blocks[:3], self.blocks[2]):
            hidden = block(hidden, source == 1 and turn == 0)
        hidden = checkpoint(self.blocks[3], hidden, source == 0, use_reentrant=False)
        if turn == 0:
            hidden = self.blocks[4](hidden, False)
        return nn.functional.cross_entropy(self.scale * self.head(hidden), tokens.roll(1))


def awkward(seed):
    torch.manual_seed(seed)
    return Awkward().double()


def tokens_of(step, source, turn):
    return torch.randint(11, (6,), generator=torch.Generator().manual_seed(100 * step + 10 * source + turn))


def train(model, sources, optimizer=torch.optim.AdamW, cheap=False, loss_of=lambda model, *inputs: model(*inputs)):
    """Returns the gradient norms and validation losses. One device takes every rank's data."""
    optimizer, figures = optimizer(model.parameters(), lr=0.02), []
    for step in range(3):
        with torch.inference_mode() if step == 0 else torch.no_grad():
            figures.append(loss_of(model, tokens_of(9, 0, 0), 0, 0).item())
        for turn in range(TURNS):
            for source in sources:
                with model.no_sync() if cheap and turn < TURNS - 1 else nullcontext():
                    loss = loss_of(model, tokens_of(step, source, turn), source, turn)
                    if turn == 0 and source == sources[0]:
                        model.zero_grad()
                    (loss / len(sources)).backward()
        figures.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        # A forward pass with no backward pass leaves gathered weights that the update makes stale.
        loss_of(model, tokens_of(9, 0, 0), 0, 0)
        optimizer.step()
    return figures


def assert_as_one_device(ranks, build=awkward, settings=None, tolerance=1e-10, cheap=False, **loop):
    def work(rank):
        model = build(rank)
        assert phalanx.shard(model, **settings or {}) is model
        return train(model, [rank], cheap=cheap, **loop), phalanx.full_state_dict(model)

    results, alone = run_ranks(ranks, work), build(0)
    expected = train(alone, range(ranks), **loop)
    for figures, _ in results:
        assert figures == pytest.approx(expected, rel=tolerance)
    torch.testing.assert_close(results[0][1], dict(alone.state_dict()), rtol=tolerance, atol=tolerance)
    assert all(weights == {} for _, weights in results[1:])


@pytest.mark.parametrize("cheap", [False, True], ids=["plain", "no_sync"])
@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_every_stage_on_an_awkward_model(zero, cheap):
    assert_as_one_device(2, settings={"zero": zero}, cheap=cheap)


@pytest.mark.parametrize(
    ("ranks", "settings"), [(4, {"replicas": 2}), (3, {"offload": True}), (2, {"units": []}), (1, {})], ids=str
)
def test_options(ranks, settings):
    assert_as_one_device(ranks, settings=settings, cheap=True)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda weights, lr: torch.optim.SGD(weights, lr, momentum=0.9, weight_decay=0.1, foreach=True),
        lambda weights, lr: torch.optim.AdamW(weights, lr, fused=True),
        torch.optim.RMSprop,
    ],
    ids=["sgd", "fused", "rmsprop"],
)
def test_other_optimizers(optimizer):
    assert_as_one_device(2, optimizer=optimizer, tolerance=1e-8)


def test_a_transformers_model_with_recomputation_that_only_rank_zero_loads(tmp_path):
    config = AutoConfig.from_pretrained(write_config(tmp_path, "qwen2"))

    def build(rank):
        torch.manual_seed(rank)
        with torch.device("meta" if rank else "cpu"):
            model = Qwen2ForCausalLM(config).double()
        model.gradient_checkpointing_enable()
        return model

    def loss_of(model, tokens, *_):
        return nn.functional.cross_entropy(model(tokens[None], use_cache=False).logits[0], tokens.roll(1))

    # Its norms work in fp32, whatever the model's dtype.
    assert_as_one_device(2, build, tolerance=1e-4, cheap=True, loss_of=loss_of)


def test_save_pretrained_points_to_full_state_dict(tmp_path):
    def work(rank):
        model = phalanx.shard(Qwen2ForCausalLM(AutoConfig.from_pretrained(write_config(tmp_path, "qwen2"))))
        with pytest.raises(InputError, match=r"phalanx\.full_state_dict"):
            model.save_pretrained(tmp_path / "saved")

    run_ranks(1, work)
    assert not (tmp_path / "saved").exists()


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))


@pytest.mark.parametrize(("zero", "rows", "held"), [(0, 8, 8), (1, 4, 8), (2, 4, 8), (3, 4, 4)])
def test_what_each_stage_keeps(zero, rows, held):
    def local_rows(weight):
        return len(weight.to_local() if hasattr(weight, "to_local") else weight)

    def work(rank):
        model = phalanx.shard(mlp(), zero)
        weight = model[0].weight
        with model.no_sync():
            loss = model(torch.randn(3, 4)).sum()
            between = local_rows(model[0].weight)
            with mock.patch.object(zero_stages, "reduce_scatter_into", wraps=reduce_scatter_into) as scattered:
                loss.backward()
        units = [isinstance(layer, FSDPModule) for layer in model]
        return local_rows(weight), between, scattered.called, units

    assert run_ranks(2, work) == [(rows, held, zero >= 2, [True, False, True, False, True])] * 2


def test_bf16_computes_in_bf16_and_keeps_fp32_masters():
    inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))

    def work(rank):
        model = mlp()
        model[4].bfloat16()
        output = phalanx.shard(model, bf16=True)(inputs)
        output.float().square().mean().backward()
        assert output.dtype == torch.bfloat16
        assert {tensor.dtype for weight in model.parameters() for tensor in (weight, weight.grad)} == {torch.float32}
        return model[0].weight.grad.full_tensor().clone()

    alone = mlp()
    alone(inputs).square().mean().backward()
    assert 0 < (run_ranks(2, work)[0] - alone[0].weight.grad).norm() < 0.05 * alone[0].weight.grad.norm()


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))

    def forward(self, run, keep):
        return {index: self.heads[index](torch.ones(3)) for index in run}[keep].sum()


@pytest.mark.parametrize("where", ["entering", "going back through"])
def test_a_unit_that_only_some_ranks_use_is_an_error_on_all_and_the_advice_works(where):
    def work(rank):
        run = [rank] if where == "entering" else [0, 1]
        with pytest.raises(InputError, match=f"{where} heads.0 while another is {where} heads.1"):
            phalanx.shard(Heads())(run, rank).backward()
        model = phalanx.shard(Heads(), units=[])
        model(run, rank).backward()
        return [head.bias.grad.full_tensor().tolist() for head in model.heads]

    assert run_ranks(2, work, timeout=60) == [[[0.5] * 3] * 2] * 2


def test_mistakes_that_need_ranks_are_refused_on_all():
    def work(rank):
        with pytest.raises(InputError, match="rank 1 has other tensors"):
            phalanx.shard(nn.Linear(2, 2 + rank))
        with pytest.raises(InputError, match="meta device on rank 0"):
            phalanx.shard(nn.Linear(2, 2, device="cpu" if rank else "meta"))
        with pytest.raises(InputError, match="does not divide"):
            phalanx.shard(mlp(), replicas=3)
        model = mlp()
        early = torch.optim.SGD(model.parameters())
        phalanx.shard(model, zero=1, units=nn.Linear)
        with pytest.raises(InputError, match="already distributed"):
            phalanx.shard(model)
        with pytest.raises(InputError, match="from before sharding"):
            early.step()
        optimizer = torch.optim.SGD(model.parameters())
        with model.no_sync():
            model(torch.ones(2, 4)).sum().backward()
        with pytest.raises(InputError, match="outside no_sync"):
            optimizer.step()

    run_ranks(2, work, timeout=60)


def test_lbfgs_and_a_loss_that_mixes_in_shards_are_refused_with_their_cause():
    def work(rank):
        plain, model = mlp(), phalanx.shard(mlp())
        torch.optim.LBFGS(plain.parameters()).step(lambda: torch.zeros(()))
        with pytest.raises(InputError, match="LBFGS needs the whole gradient"):
            torch.optim.LBFGS(model.parameters()).step(lambda: pytest.fail("no pass may begin"))
        penalty = sum(weight.square().sum() for weight in model.parameters())
        with pytest.raises(InputError, match=r"mixes a plain tensor .* p\.full_tensor\(\)"):
            (model(torch.ones(2, 4)).square().mean() + penalty).backward()

    run_ranks(2, work, timeout=60)


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("gpt2", {}, "nn.Module"),
        (nn.ModuleList([nn.Linear(1, 1)]), {}, "forward method"),
        (nn.ReLU(), {}, "no parameters"),
        (nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).double()), {}, "mix torch.float32 and torch.float64"),
        (Awkward(), {"zero": 4}, "zero must be"),
        (Awkward(), {"zero": "3"}, "zero must be"),
        (Awkward(), {"replicas": 0}, "replicas must be"),
        (Awkward(), {"zero": 0, "replicas": 2}, "needs sharding"),
        (Awkward(), {"bf16": "no"}, "True or False"),
        (Awkward(), {"device": "gpu"}, "device must be"),
        (Awkward(), {"units": nn.Conv1d}, "Conv1d matches none"),
        (Awkward(), {"units": "Block"}, "'Block' matches none"),
        (Awkward(), {"units": Block}, "blocks.0 shares a parameter"),
        (Awkward(), {"units": nn.ModuleList}, "blocks has no forward"),
    ],
)
def test_bad_arguments(model, settings, words):
    with pytest.raises(InputError, match=words):
        phalanx.shard(model, **settings)
    assert not dist.is_initialized()


def test_a_lone_process_and_an_import_that_leaves_pytorch_alone():
    script = """
import sys, phalanx
assert "torch" not in sys.modules
import torch
model = phalanx.shard(torch.nn.Linear(2, 1), device="cpu")
model(torch.tensor([3.0, 4.0])).sum().backward()
print(model.weight.grad.full_tensor().tolist())
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (0, "[[3.0, 4.0]]\n"), ended.stderr


def test_the_example_learns_under_torchrun_resumes_and_saves_its_model(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
    torchrun += ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")

    def run():
        words = ("--steps", 12, "--out", tmp_path, "--checkpoints", tmp_path / "checkpoints")
        with running(EXAMPLE, *words, program=torchrun) as job:
            losses = [float(loss) for loss in re.findall(r"loss (\S+)", job.ends_with(0))]
        return losses, (tmp_path / "model.safetensors").read_bytes()

    losses, weights = run()
    assert len(losses) == 12 and losses[0] > 5
    assert run() == (losses[10:], weights), "it goes on from step 10, with the same bits"
    tokens = torch.tensor([list(Path(subprocess.__file__).read_bytes()[-512:])]).view(-1, 64)
    assert AutoModelForCausalLM.from_pretrained(tmp_path)(tokens, labels=tokens).loss < 4

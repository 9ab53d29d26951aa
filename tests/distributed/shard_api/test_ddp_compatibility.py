"""Whatever an ordinary loop does, `phalanx.shard` gives one device's result or refuses by name."""

import os
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from random import Random
from types import SimpleNamespace

import pytest
import torch
from support.ranks import run_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import phalanx
from phalanx.errors import InputError

SEEDS = int(os.environ.get("PHALANX_LOOP_SEEDS", 3))


@dataclass
class Output:
    hidden: torch.Tensor


class Slotted:
    __slots__ = ("hidden",)

    def __init__(self, hidden):
        self.hidden = hidden


WRAPPERS = {
    "tensor": (lambda hidden: hidden, lambda output: output),
    "dataclass": (Output, lambda output: output.hidden),
    "object": (lambda hidden: SimpleNamespace(inner=[hidden]), lambda output: output.inner[0]),
    "slots": (Slotted, lambda output: output.hidden),
    "closure": (lambda hidden: lambda: hidden, lambda output: output()),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.rare, self.inner, self.outer = nn.Linear(5, 5), nn.Linear(5, 7), nn.Linear(7, 5)
        self.gate = nn.Parameter(torch.rand(5))

    def forward(self, hidden, losses, wrap, rare):
        result = self.outer(self.inner(self.rare(hidden) if rare else hidden).tanh())
        self.penalty = (result * self.gate).square().mean()
        losses.append(result.mean())
        return wrap(result)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(3, 5), nn.Linear(5, 2)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, inputs, wrapper="tensor", rare=False, depth=3, recompute=False, fail=False):
        (wrap, unwrap), hidden = WRAPPERS[wrapper], self.first(inputs)
        losses = [hidden.mean()]
        for block in self.blocks[:depth]:
            if recompute:
                hidden = hidden + unwrap(checkpoint(block, hidden, [], wrap, rare, use_reentrant=False))
            else:
                hidden = hidden + unwrap(block(hidden, losses, wrap, rare))
            if fail:
                raise MemoryError
        self.penalty = sum(losses)
        return wrap(self.head(hidden))


def build():
    torch.manual_seed(0)
    return Model().double()


def total(norms):
    return sum(norm**2 for norm in norms) ** 0.5


NORMS = [
    lambda model, grads: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    lambda model, grads: nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type="inf"),
    lambda model, grads: nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type=1, foreach=True),
    lambda model, grads: nn.utils.clip_grad_value_(model.parameters(), 0.01) or 0,
    lambda model, grads: phalanx.AdaGC(model.parameters(), 0.1).step().bfloat16(),
    lambda model, grads: f"{nn.utils.get_total_norm(grads):.12f}",
    lambda model, grads: total(grad.norm() for grad in grads),
    lambda model, grads: total(grad.data.norm(2).item() for grad in grads),
    lambda model, grads: sum(grad.norm() for grad in grads) + 1,
    lambda model, grads: torch.stack([grad.norm() for grad in grads]).mean(),
    lambda model, grads: sum(grad.square().sum() for grad in grads).sqrt(),
    lambda model, grads: max(grad.abs().max() for grad in grads),
    lambda model, grads: total(weight.norm().item() for weight in model.parameters()),
]


class Loop:
    """Makes the same seeded choices on every rank and on one device, which takes all the ranks' data."""

    def __init__(self, model, sources, seed):
        self.model, self.sources, self.random = model, sources, Random(seed)
        self.parts = [model.first, *model.blocks[1:], model.blocks[1].inner, model.head]
        groups = [list(model.blocks[0].inner.parameters())]
        groups.append([each for each in model.parameters() if not any(each is other for other in groups[0])])
        self.optimizers = [torch.optim.SGD(each, 0.05, 0.9, weight_decay=0.1, foreach=seed % 2 == 0) for each in groups]
        self.figures, self.story = [], []

    def run(self):
        for _ in range(4):
            for _ in range(self.random.randint(0, 4)):
                self.do(self.backward_without_sync, self.backward_without_sync, self.backward, self.clear, self.freeze)
            self.do(self.backward)
            self.do(self.evaluate, self.fail, self.backward, self.freeze)
            self.do(self.measure)
            self.step()
            self.do(self.clear, self.drop_a_bad_batch)
            self.do(self.step, self.freeze)
        return self.figures, self.story

    def do(self, *habits):
        habit = self.random.choice(habits)
        self.story.append(habit.__name__)
        habit()

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def inputs(self, seed, source):
        generator = torch.Generator().manual_seed(10 * seed + source)
        return torch.randn(2, 4, 3, dtype=torch.float64, generator=generator)

    def backward(self, scale=1.0):
        choose = self.random.choice
        kind = choose(["output", "in place", "attributes", "only attributes", "hook", "two forward", "two backward"])
        options = {"wrapper": choose(list(WRAPPERS)), "depth": choose([2, 3, 3]), "recompute": choose([0, 0, 1])}
        seed, rare = self.random.randrange(1000), choose([None, 0, 1])
        between = choose([self.evaluate, None if options["recompute"] else self.freeze, None, None, None])
        self.story.append((kind, options, between and between.__name__))
        losses = [self.loss(kind, self.inputs(seed, each), rare=rare == each, **options) for each in self.sources]
        loss = scale * sum(losses) / len(losses)
        if between:
            between()
        if kind == "two backward":
            loss.backward(retain_graph=True, inputs=choose([None, self.optimizers[0].param_groups[0]["params"]]))
        loss.backward()

    def loss(self, kind, inputs, **options):
        model, unwrap, caught = self.model, WRAPPERS[options["wrapper"]][1], []
        with model.blocks[1].inner.register_forward_hook(lambda *call: caught.append(call[2])):
            output = unwrap(model(inputs, **options))
        if kind == "hook":
            return caught[0].square().mean()
        if kind == "in place":
            output /= 2
        if kind == "two forward":
            output = output * unwrap(model(inputs.flip(0), **options))
        penalty = model.blocks[0].penalty + model.blocks[1].penalty
        if kind == "only attributes":
            return penalty
        return output.square().mean() + (penalty + model.penalty if kind == "attributes" else 0)

    def backward_without_sync(self, scale=1.0):
        with getattr(self.model, "no_sync", nullcontext)():
            self.backward(scale)

    def drop_a_bad_batch(self):
        self.backward_without_sync(scale=float("nan"))
        self.clear(everything=True)

    def clear(self, everything=False):
        way, to_none = self.random.randrange(3 if everything else 5), self.random.random() < 0.5
        self.story.append((way, to_none))
        if way == 2:
            for weight in self.model.parameters():
                if to_none:
                    weight.grad = None
                elif weight.grad is not None:
                    weight.grad.data.zero_()
        for owner in [[self.model], self.optimizers, [], self.optimizers[:1], [self.model.blocks[1]]][way]:
            owner.zero_grad(set_to_none=to_none)

    def freeze(self):
        """The first block always trains, so that every loss has a backward pass."""
        self.random.choice(self.parts).requires_grad_(self.random.random() < 0.5)

    def evaluate(self):
        with self.random.choice([torch.no_grad, torch.inference_mode, nullcontext])():
            self.figures.append(self.model(self.inputs(0, 0)).sum().item())

    def fail(self):
        with suppress(MemoryError):
            self.model(self.inputs(0, 0), fail=True)

    def measure(self):
        self.story.append(way := self.random.randrange(len(NORMS)))
        if grads := [weight.grad for weight in self.model.parameters() if weight.grad is not None]:
            self.figures.append(float(NORMS[way](self.model, grads)))


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(2, {"zero": 0}), (2, {"zero": 1}), (2, {"zero": 2}), (2, {"zero": 3}), (4, {"replicas": 2})],
    ids=str,
)
def test_seeded_loops_match_one_device(ranks, settings):
    seeds = [1000 * ranks + 100 * settings.get("zero", 0) + each for each in range(SEEDS * 2 // ranks)]

    def work(rank):
        results = []
        for seed in seeds:
            loop = Loop(phalanx.shard(build(), **settings), [rank], seed)
            try:
                results.append((loop.run()[0], phalanx.full_state_dict(loop.model)))
            except Exception as error:
                raise AssertionError(f"seed {seed}: {loop.story}") from error
        return results

    results = run_ranks(ranks, work, timeout=100)
    for at, seed in enumerate(seeds):
        alone = build()
        expected, story = Loop(alone, range(ranks), seed).run()
        for rank in range(ranks):
            assert results[rank][at][0] == pytest.approx(expected, rel=1e-9), (seed, story)
        torch.testing.assert_close(
            results[0][at][1], dict(alone.state_dict()), rtol=1e-9, atol=1e-9, msg=f"{seed} {story}"
        )


def test_every_norm_is_the_whole_models_on_every_rank():
    def norms(model):
        figures = []
        for norm in NORMS:
            model.zero_grad()
            model(torch.ones(2, 3).double(), rare=True).sum().backward()
            figures.append(float(norm(model, [each.grad for each in model.parameters() if each.grad is not None])))
        grad = model.head.weight.grad
        largest = grad.abs().max().item()
        return [*figures, largest, float(grad.sum()), grad.norm().tolist(), bool((grad.abs() < largest).all())]

    for figures in run_ranks(2, lambda rank: norms(phalanx.shard(build())), timeout=60):
        assert figures == pytest.approx(norms(build()), rel=1e-9)


def layers(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).to(dtype)


def batch(seed, dtype=torch.float32):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(seed), dtype=dtype)


@pytest.mark.parametrize("zero", [1, 3])
def test_bf16_gives_an_unfrozen_block_an_fp32_master_and_forgets_a_dropped_batch(zero):
    def train(model, sources, no_sync=nullcontext):
        model[2].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        for step in range(3):
            with no_sync():
                (model(batch(9)).sum() * float("nan")).backward()
                optimizer.zero_grad()
                (model(batch(8)).sum()).backward()
            model[2].bias.requires_grad_(step > 0)
            model[2].weight.requires_grad_(step > 0)
            model[0].bias.requires_grad_(step != 1)
            for source in sources:
                (model(batch(source)).sum() / len(sources)).backward()
            optimizer.step()

    def work(rank):
        results = []
        for dtype in (torch.bfloat16, torch.float32):
            model = layers(torch.bfloat16).to(dtype)
            model[2].requires_grad_(False)
            train(phalanx.shard(model, zero, bf16=True), [rank], model.no_sync)
            results.append(phalanx.full_state_dict(model))
        return results

    start, alone = layers(torch.bfloat16).float().state_dict(), layers(torch.bfloat16).float()
    train(alone, range(2))
    for weights in run_ranks(2, work, timeout=60)[0]:
        for name, expected in alone.state_dict().items():
            assert weights[name].dtype == torch.float32
            assert (weights[name] - expected).norm() < 0.05 * (expected - start[name]).norm(), name


@pytest.mark.parametrize("zero", [1, 3])
def test_penalties_on_gradients_and_on_weights(zero):
    def train(model, sources):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            for source in sources:
                inputs = batch(step + 10 * source, torch.float64).requires_grad_()
                (slope,) = torch.autograd.grad(output := model(inputs).sum(), inputs, create_graph=True)
                ((output + slope.square().sum()) / len(sources)).backward()
            with getattr(model, "no_sync", nullcontext)():
                model(batch(5, torch.float64)).sum().backward()
            sum(weight.square().sum() for weight in optimizer.param_groups[0]["params"]).backward()
            loss = model(batch(6, torch.float64)).sum()
            for weight in model.parameters():
                loss = loss + (weight.full_tensor() if hasattr(weight, "full_tensor") else weight).abs().sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    weights, _ = run_ranks(
        2, lambda rank: phalanx.full_state_dict(train(phalanx.shard(layers(torch.float64), zero), [rank]))
    )
    torch.testing.assert_close(weights, dict(train(layers(torch.float64), range(2)).state_dict()), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("zero", [0, 3])
def test_changes_to_rows_and_through_data_reach_the_shards(zero):
    def train(model, sources):
        norms = []
        for step in range(2):
            model.zero_grad()
            for source in sources:
                (model(batch(step + 10 * source)).sum() / len(sources)).backward()
            model[0].weight.grad[:5] = 0
            model[0].weight.grad[6] *= 2
            model[2].weight.grad[3:, 1] = torch.arange(5.0)
            model[2].bias.grad[torch.tensor([1, 7])] = 1
            norms += torch.tensor([weight.grad.norm() for weight in model.parameters()]).tolist()
            norms.append(model[2].weight.grad[6].norm().item())
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
            with torch.no_grad():
                model[2].weight[7] = model[2].weight[0]
            model(batch(0))  # With no backward pass, this leaves gathered weights in the model.
            for weight in model.parameters():
                weight.data.clamp_(-0.3, 0.3)
        return norms

    def work(rank):
        model = phalanx.shard(layers(), zero)
        return train(model, [rank]), phalanx.full_state_dict(torch.compile(model, backend="eager"))

    alone = layers()
    torch.testing.assert_close(run_ranks(2, work, timeout=60)[0], (train(alone, range(2)), dict(alone.state_dict())))


def assign_to_data(model):
    model[0].weight.data = model[0].weight.data / 2


def clip_in_no_sync(model):
    with model.no_sync():
        model(batch(0)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)


def make_an_optimizer_after_a_forward_pass(model):
    loss = model(batch(0)).sum()
    optimizer = torch.optim.SGD(model.parameters())
    loss.backward()
    optimizer.step()


def add_a_layer(model):
    model.append(nn.Linear(1, 1))(batch(0))


def clamp_gathered_weights(model):
    model(batch(0))
    with torch.no_grad():
        model[0].weight.clamp_(0, 1)
    model(batch(0))


def go_on_after_a_failed_backward_pass(model):
    inputs = batch(0).requires_grad_()
    inputs.register_hook(lambda _: 1 / 0)
    with suppress(ZeroDivisionError):
        model(inputs).sum().backward()
    model(inputs)


def unfreeze_another_dtype(_):
    model = nn.Sequential(nn.Linear(4, 4))
    model.spare = nn.Linear(1, 1).double().requires_grad_(False)
    phalanx.shard(model, units=[]).requires_grad_()(batch(0))


MISTAKES = {
    "assigning to .data": assign_to_data,
    "only a copy": lambda model: model[0].weight.data[0].zero_(),
    "outside no_sync": clip_in_no_sync,
    "given gathered weights": make_an_optimizer_after_a_forward_pass,
    "5.weight was added": add_a_layer,
    "0.weight was changed in place": clamp_gathered_weights,
    "failed midway": go_on_after_a_failed_backward_pass,
    "mix torch.float32 and torch.float64": unfreeze_another_dtype,
    "register_hook on 0.bias": lambda model: (model[0].bias.register_hook(abs), model(batch(0))),
    "entering 0 before the model has run": lambda model: model[0](batch(0)),
    "cast to torch.float64": lambda model: model.double()(batch(0)),
    r"autograd\.grad would give": lambda model: torch.autograd.grad(model(batch(0)).sum(), list(model.parameters())),
    "first was called while": lambda _: phalanx.shard(build()).forward(torch.ones(3)),
}


def test_what_cannot_match_one_device_is_refused_by_name():
    def work(rank):
        for words, mistake in MISTAKES.items():
            with pytest.raises(InputError, match=words):
                mistake(phalanx.shard(layers(), zero=1))

    run_ranks(2, work, timeout=60)


def test_slurms_tasks_never_train_apart_in_silence(monkeypatch):
    slurm = {"JOB_ID": "1", "STEP_ID": "0", "NTASKS": "8", "PROCID": "0", "JOB_NODELIST": "n1"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with pytest.raises(InputError, match="8 tasks without RANK"):
        phalanx.shard(layers())

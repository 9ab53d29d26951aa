"""The static check passes sound placements at full scale, and fails each kind of broken one."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.engines import make_job
from support.models import BASE, write_config

from phalanx.data.stream import Samples
from phalanx.distributed.mesh import Axis
from phalanx.spec.layout import layout, sharding
from phalanx.spec.layout.sharding import FusedParameter, TpReplication
from phalanx.tools.verify import placements
from phalanx.tools.verify.placements import check_placements, context_positions, micro_batch_samples
from phalanx.train.batch import read_batch

LAYOUT = {"dp": 4, "replicas": 2, "cp": 2, "tp": 4, "pp": 2, "ep": 4}


@pytest.fixture
def job(tmp_path):
    model = write_config(tmp_path, "qwen3_moe", tie_word_embeddings=True)
    return make_job(model, LAYOUT, train={"global_batch": 19})


def test_sound_placements_pass(job, tmp_path):
    assert check_placements(job) == []
    model = write_config(tmp_path, "qwen3_moe", num_experts=256)
    assert check_placements(make_job(model, {"dp": 1024, "cp": 2, "tp": 4, "pp": 2, "ep": 64})) == []


def test_it_reasons_about_the_batch_that_the_engine_reads(job):
    length = job.run.data.seq_len
    numbered = np.arange(19 * (length + 1)).reshape(19, -1)
    for dp, cp in product(range(4), range(2)):
        axes = {"cp": Axis(2, cp), "tp": Axis(4), "coordinates": SimpleNamespace(dp=dp)}
        mesh = SimpleNamespace(layout=job.layout, device=torch.device("cpu"), **axes)
        batch = read_batch(lambda rows: Samples(numbered[list(rows)], None), 19, job, mesh)
        positions = [at for span in context_positions(job.layout, length, cp) for at in span]
        expected = [
            numbered[list(samples)][:, positions].flatten().tolist() for samples in micro_batch_samples(job, 19, dp)
        ]
        assert [each.tokens[each.padding_mask].tolist() for each in batch.micro_batches] == expected


def each_fused_parameter(change):
    def stage_units(units, *args):
        return [
            replace(unit, fused_parameters=tuple(change(each, args[2]) for each in unit.fused_parameters))
            for unit in units
        ]

    return placements, "stage_units", stage_units


def named(name, **changes):
    return each_fused_parameter(
        lambda fused_parameter, coordinates: (
            replace(fused_parameter, **changes) if fused_parameter.name == name else fused_parameter
        )
    )


def restacked(fused_parameter, coordinates):
    return (
        replace(fused_parameter, parts=fused_parameter.parts[::-1])
        if fused_parameter.name == "kv" and coordinates.tp == 1
        else fused_parameter
    )


def one_slot(fused_parameter, coordinates):
    return (
        replace(fused_parameter, tp_replication=replace(fused_parameter.tp_replication, version=0))
        if fused_parameter.name == "kv"
        else fused_parameter
    )


def vocab_ranges(change):
    def even_split(own, total, parts, index):
        return change(own, index) if total == BASE["vocab_size"] else own

    return sharding, "even_split", even_split


BROKEN = {
    "norm not summed": (named("q_norm", tp_replication=None), "q_norm.weight", "a sum joins only 1", "tp"),
    "every copy counts": (
        named("router", tp_replication=TpReplication(0, 1, True)),
        "mlp.gate.weight",
        "4 copies count",
        "tp",
    ),
    "tied copy forgotten": (named("output", tied_copy=False), "embed_tokens", "a sum joins only 1", "pp"),
    "different heads summed": (each_fused_parameter(one_slot), "k_proj", "summed with that of other rows", "tp"),
    "copies cut differently": (each_fused_parameter(restacked), "k_proj", "stacked differently", "tp"),
    "remainder dropped": (vocab_ranges(lambda own, tp: own[:25]), "embed_tokens", "cover 2400 of its 2424", "tp"),
    "splits overlap": (vocab_ranges(lambda own, tp: range(own.start - (tp > 0), own.stop)), "embed", "overlap", "tp"),
    "layer on no stage": (
        (sharding, "stage_layers", lambda runs, *args: (runs[0][1:], *runs[1:])),
        "layers.0.",
        "cover 0",
        "pp",
    ),
    "last shard lost": (
        (FusedParameter, "shard_parts", lambda parts, fused_parameter, share: [] if share.shard == 3 else parts),
        "embed_tokens",
        "is on no rank",
        "dp",
    ),
    "replicas not summed": (
        (layout, "_shard_coordinates", lambda share, *args: replace(share, copy=0, copies=1)),
        "dense",
        "8 ranks produce each gradient, but rank 0 sums over 4",
        "dp",
    ),
    "too few micro-batches": (
        (placements, "gradient_accumulation_steps", lambda count, *args: count - 1),
        "batch",
        "sample 16 is on no rank",
        "dp",
    ),
    "sequence not padded": ((placements, "sequence_multiple", lambda *args: 1), "sequence", "6 is on no rank", "cp"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_placements_fail(job, monkeypatch, name):
    (owner, function, spoil), tensor, problem, axis = BROKEN[name]
    original = getattr(owner, function)
    monkeypatch.setattr(owner, function, lambda *args: spoil(original(*args), *args))
    first = check_placements(job)[0]
    assert tensor in first.tensor and problem in first.problem and first.axis == axis, first

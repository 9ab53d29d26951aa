"""The twin of any sound job is a valid small job with the same axes and remainders, and both have sound placements."""

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from support.engines import make_job
from support.models import FAMILIES, write_config

from phalanx.errors import InputError
from phalanx.spec.config.run import RunFile
from phalanx.spec.layout.rules import layout_problem
from phalanx.spec.model.parameters import parameter_count
from phalanx.tools.verify.placements import check_placements
from phalanx.tools.verify.remainders import remainders
from phalanx.tools.verify.sizing import job_to_run
from phalanx.tools.verify.twin import shrunk, twin_of, with_little_data

AXES = ("dp", "replicas", "tp", "pp", "cp", "ep", "dense_shards", "stages_per_rank")


def draw_job(data, folder):
    def one_of(*values):
        return data.draw(st.sampled_from(values))

    family, kv_heads, layers = one_of(*sorted(FAMILIES)), one_of(1, 2, 3, 8), one_of(2, 7, 16, 30)
    heads = kv_heads * one_of(4, 1, 3, 7)
    dp, zero, schedule = (
        one_of(1, 2, 6, 64),
        one_of(3, 2, 1, 0),
        one_of("1f1b", "gpipe", "interleaved", "zero-bubble", "dualpipe"),
    )
    layout = {
        "dp": dp,
        "zero": zero,
        "replicas": one_of(*(n for n in (1, 2, dp) if dp % n == 0)) if zero else 1,
        "tp": one_of(*(n for n in (1, 2, 3, 8) if n <= heads)),
        "pp": one_of(*(n for n in (1, 2, 4, 16) if n <= layers)),
        "cp": one_of(1, 2, 5),
        "schedule": schedule,
        "chunks": one_of(None, 3, 8) if schedule == "interleaved" else None,
        "recompute": one_of("none", "selective", "full"),
    }
    config = {
        "num_key_value_heads": kv_heads,
        "num_attention_heads": heads,
        "hidden_size": heads * one_of(128, 65),
        "head_dim": 128,
        "num_hidden_layers": layers,
        "intermediate_size": one_of(3072, 1001),
        "vocab_size": one_of(49152, 50257),
        "tie_word_embeddings": one_of(False, True),
        "sliding_window": one_of(100, 10_000),
    }
    moe = {}
    if key := next((key for key in FAMILIES[family] if key.endswith("experts")), None):
        groups = config["n_group"] = one_of(1, 3, 4) if family == "deepseek_v3" else 1
        config["topk_group"] = min(groups, 2)
        experts = config[key] = groups * one_of(8, 5, 16)
        moe = {"dispatch": one_of("rail", "plain"), "node_ranks": one_of(4, 1, 8), "farskip": one_of(0, 0.3, 1)}
        room = dp * layout["cp"] * layout["tp"] // layout["replicas"]
        layout["ep"] = one_of(*(n for n in (8, 5, 3, 2, 1) if room % n == 0 and n <= experts))
    batch = one_of(1536, 4, 77, [{"from_tokens": 0, "batch": 3}, {"from_tokens": 1, "batch": 768}])
    train = {"global_batch": batch, "micro_batch": one_of(1, 2, 4)}
    try:
        model = write_config(folder, family, **config)
        return make_job(model, layout, data={"seq_len": one_of(3840, 1023, 7)}, train=train, moe=moe)
    except InputError:
        assume(False)


@settings(max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data(), most_ranks=st.sampled_from([16, 4, 32]))
def test_twins_are_valid_and_keep_every_axis_and_remainder(tmp_path_factory, data, most_ranks):
    job = draw_job(data, tmp_path_factory.mktemp("model"))
    twin = twin_of(job, most_ranks)

    assert layout_problem(twin.shape, twin.layout) is None
    assert RunFile.model_validate(twin.run.model_dump()).layout.tp == twin.layout.tp
    assert twin.shape.heads % twin.shape.kv_heads == 0 and twin.micro_batch <= twin.timeline.batches[-1]
    assert twin.shape.experts is None or twin.shape.experts.top_k <= twin.shape.experts.count
    if experts := twin.shape.experts:
        assert (
            experts.count % experts.groups == 0
            and experts.top_k <= experts.top_groups * experts.count // experts.groups
        )
        assert (experts.top_groups < experts.groups) == (job.shape.experts.top_groups < job.shape.experts.groups)
    assert 0 < twin.shape.rotary_dim <= twin.shape.head_dim and twin.layout.ep % twin.node_ranks == 0
    assert twin.shape.farskip_layers <= twin.shape.layers and bool(twin.shape.farskip_layers) == bool(
        job.run.moe.farskip
    )
    assert check_placements(twin) == []
    assert twin.layout.ranks <= max(most_ranks, 32) and parameter_count(twin.shape) < 10**7
    assert twin.layout == job.layout or job.layout.ranks > most_ranks
    assert [getattr(twin.layout, axis) > 1 for axis in AXES] == [getattr(job.layout, axis) > 1 for axis in AXES]
    for setting in ("zero", "schedule", "recompute"):
        assert getattr(twin.layout, setting) == getattr(job.layout, setting)
    assert set(remainders(twin)) >= set(remainders(job))
    assert set(remainders(with_little_data(job))) >= set(remainders(job))


@settings(max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_a_twin_for_a_gpu_has_the_sizes_by_which_kernels_are_chosen(tmp_path_factory, data):
    job = draw_job(data, tmp_path_factory.mktemp("model"))
    twin = twin_of(job, 8, same_kernels=True)

    def by_kernel(shape):
        widths = (shape.hidden, shape.experts.width) if shape.experts else ()
        return shape.head_dim, shape.value_dim, shape.rotary_dim, [width % 8 == 0 for width in widths]

    assert by_kernel(twin.shape) == by_kernel(job.shape)
    for small in (twin, with_little_data(job, same_kernels=True)):
        assert small.run.data.seq_len >= min(256 * small.layout.cp, job.run.data.seq_len)
    assert layout_problem(twin.shape, twin.layout) is None and check_placements(twin) == []


def test_the_remainders_are_those_worked_out_by_hand(tmp_path):
    model = write_config(tmp_path, "qwen2", intermediate_size=36)
    assert set(remainders(make_job(model, {"tp": 4, "dp": 2}))) == {
        "heads do not divide by tp",
        "there are fewer KV heads than tp",
        "heads share KV heads",
        "the vocabulary does not divide by tp",
        "the sequence does not divide by cp x tp",
        "the window is shorter than the sequence",
        "the embeddings are tied",
        "the batch does not divide by dp x micro-batch",
        "a micro-batch is part full",
        "rows do not divide by the ZeRO shards",
    }


def test_a_job_shrinks_no_more_than_it_must(tmp_path):
    def changes(layout, config, **sections):
        job = make_job(write_config(tmp_path, "mistral", **config), layout, **sections)
        return shrunk(job, job_to_run(job, 16, 0, real_size=False)[0])

    assert changes({"tp": 3}, {}) == {}
    assert changes({"tp": 3}, {}, train={"global_batch": 2**20}).keys() == {"global_batch"}
    assert "tp" not in (wide := changes({"tp": 3}, {"hidden_size": 6 * 10**5})) and "hidden" in wide
    assert "tp" not in (many := changes({"tp": 6, "dp": 100}, {})) and many["dp"] == (100, 2)


def test_the_real_size_is_refused_where_it_cannot_fit(tmp_path):
    job = make_job(write_config(tmp_path, "llama", hidden_size=6 * 10**5, intermediate_size=10**7))
    with pytest.raises(InputError, match="--real-size does not fit"):
        job_to_run(job, None, 0, real_size=True)

"""Any layout computes what one device does, to 1e-10 in fp64."""

import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from support.engines import assert_same_training, make_job, take_steps
from support.models import FAMILIES, write_config

from phalanx.errors import InputError

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble", "dualpipe"]


def assert_as_one_device(model, layout, **sections):
    job = make_job(model, layout, **sections)
    # One device takes the batch in one piece, so that accumulation is tested too.
    whole = {**sections.pop("train", {}), "micro_batch": job.timeline.batch_at(0)}
    assert_same_training(take_steps(job), take_steps(make_job(model, train=whole, **sections)))


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("llama", {}, {"tp": 2}),
        ("llama", {}, {"tp": 5}),
        ("llama", {"num_key_value_heads": 3}, {"tp": 2, "dp": 2, "zero": 1}),
        ("qwen2", {}, {"tp": 3, "dp": 2}),
        ("qwen3", {}, {"tp": 2, "recompute": "selective"}),
        ("mistral", {}, {"cp": 3}),
        ("mixtral", {}, {"tp": 2, "cp": 2, "dp": 2}),
        ("mixtral", {}, {"ep": 2}),
        ("mixtral", {}, {"ep": 4, "recompute": "full"}),
        ("qwen3_moe", {}, {"ep": 3, "dp": 3, "tp": 2, "zero": 2, "recompute": "selective"}),
        ("qwen3_moe", {}, {"ep": 2, "dp": 4, "replicas": 2}),
        ("qwen3_moe", {}, {"ep": 2, "dp": 4, "zero": 0}),
        ("qwen3_moe", {}, {"pp": 3}),
    ],
    ids=lambda value: ",".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else value,
)
def test_each_axis_on_sizes_that_do_not_divide(tmp_path, family, changes, layout):
    assert_as_one_device(write_config(tmp_path, family, **changes), layout)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("family", "layout"), [("qwen2", {}), ("qwen3_moe", {"dp": 2, "ep": 2, "recompute": "full"})])
def test_every_schedule(tmp_path, schedule, family, layout):
    model = write_config(tmp_path, family, num_hidden_layers=3, tie_word_embeddings=True)
    assert_as_one_device(model, {**layout, "pp": 2, "schedule": schedule}, train={"global_batch": 11})


def test_all_five_axes_on_sixteen_ranks(tmp_path):
    model = write_config(tmp_path, "qwen3_moe", tie_word_embeddings=True, use_sliding_window=True, sliding_window=6)
    layout = {"dp": 2, "cp": 2, "tp": 2, "pp": 2, "ep": 4, "schedule": "interleaved", "recompute": "selective"}
    assert_as_one_device(model, layout, data={"document_mask": True}, train={"global_batch": 8})


@st.composite
def layouts(draw):
    layout, room = {}, 6
    for axis in draw(st.permutations(["dp", "tp", "cp", "pp"])):
        layout[axis] = draw(st.sampled_from([size for size in (2, 3, 1) if size <= room]))
        room //= layout[axis]
    zero = draw(st.sampled_from([3, 2, 1, 0]))
    return layout | {
        "zero": zero,
        "replicas": draw(st.sampled_from([1, layout["dp"] if zero else 1])),
        "schedule": draw(st.sampled_from(SCHEDULES)),
        "recompute": draw(st.sampled_from(["none", "selective", "full"])),
    }


@settings(
    max_examples=30,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(family=st.sampled_from(sorted(FAMILIES)), layout=layouts(), data=st.data())
def test_random_shapes_and_layouts(tmp_path_factory, family, layout, data):
    def between(least, most):
        return data.draw(st.integers(least, most))

    kv_heads = between(1, 3)
    heads = kv_heads * between(1, 3)
    changes = {
        "num_key_value_heads": kv_heads,
        "num_attention_heads": heads,
        "hidden_size": heads * between(4, 7),
        "num_hidden_layers": between(3, 5),
        "intermediate_size": between(5, 30),
        "vocab_size": between(20, 70),
        "tie_word_embeddings": data.draw(st.booleans()),
    }
    if family in ("mixtral", "qwen3_moe"):
        ranks = layout["dp"] * layout["cp"] * layout["tp"] // layout["replicas"]
        layout["ep"] = data.draw(st.sampled_from([size for size in (4, 3, 2, 1) if ranks % size == 0]))
    model = write_config(tmp_path_factory.mktemp("model"), family, **changes)
    sections = {
        "data": {"seq_len": between(3, 19), "document_mask": data.draw(st.booleans())},
        "train": {"global_batch": between(3, 9), "micro_batch": between(1, 3)},
    }
    try:
        make_job(model, layout, **sections)
    except InputError:
        assume(False)
    assert_as_one_device(model, layout, **sections)

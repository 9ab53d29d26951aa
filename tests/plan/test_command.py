"""`phalanx plan`, and the Python function that answers alike."""

import json
import os
import re

import pytest
import yaml
from support.command import phalanx, refusal

from phalanx.errors import InputError
from phalanx.plan import plan
from phalanx.plan.output.text import render_text
from phalanx.plan.request import make_request
from phalanx.plan.result import make_plans
from phalanx.plan.time import error_bounds
from phalanx.spec.config.load import load_run
from phalanx.spec.job import resolve_job

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
CLUSTER = {"hardware": "h100-sxm", "gpus": 16, "seq_len": 8192, "global_batch": 64}
WORDS = [word for key, value in CLUSTER.items() for word in (f"--{key.replace('_', '-')}", value)]


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(LLAMA_8B))
    return tmp_path / "model.json"


def write_run(model, **sections):
    run = {"model": {"source": model.name}, "data": {"train": "absent.txt", "seq_len": 8192}} | sections
    run["train"] = {"steps": 1000, "global_batch": 64} | sections.get("train", {})
    model.with_name("run.yaml").write_text(yaml.safe_dump(run))
    return model.with_name("run.yaml")


def test_the_command_prints_what_the_function_returns_and_never_imports_pytorch(model):
    ended = phalanx("plan", model, *WORDS, "--json", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "torch" not in [line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()]
    found = json.loads(ended.stdout)
    assert found == plan(model, **CLUSTER)
    assert found["parameters"] == 8_030_261_248
    seconds = [each["step_seconds"] for each in found["plans"]]
    assert len(seconds) == 5 and seconds == sorted(seconds)
    for each in found["plans"]:
        *parts, total = each["memory_bytes"].values()
        assert each["verdict"] == "safe" and sum(parts) == total <= 0.8 * 80 * 2**30
        assert each["tokens_per_s"] == pytest.approx(64 * 8192 / each["step_seconds"]) and 0.1 < each["mfu"] < 0.8
        assert list(each["communication_bytes"]) == ["dp", "tp", "pp", "cp", "ep"]


def merged(run_file, printed):
    """Merges printed lines into a run file as a person would: the layout whole, and other sections key by key."""
    run = yaml.safe_load(run_file.read_text())
    for section, settings in yaml.safe_load(printed).items():
        run[section] = settings if section == "layout" else run.get(section, {}) | settings
    run_file.write_text(yaml.safe_dump(run))
    return run_file


def test_the_printed_lines_make_a_run_of_the_first_plan(model):
    printed = phalanx("plan", model, *WORDS).stdout.partition("run file:\n")[2]
    run_file = merged(write_run(model, data={"train": "absent.txt", "seq_len": 128}), printed)
    job, best = resolve_job(load_run(run_file), 16, 8), plan(model, **CLUSTER)["plans"][0]
    assert (job.layout.ranks, job.micro_batch) == (16, best["micro_batch"])
    assert (job.run.cluster.nodes, job.run.data.seq_len) == (2, 8192)
    (costed,) = plan(run_file)["plans"]
    assert costed | {"forecast": None, "run_file": None} == best | {"forecast": None, "run_file": None}


@pytest.mark.parametrize("from_run_file", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"gpus": 4, "precision": "fp32", "compile": False, "seq_len": 512, "hardware": "H200"},
        {"gpus": 12, "gpus_per_node": 4, "hardware": "sub folder/#ours.yaml"},
        {"gpus": 32, "dispatch": "plain", "farskip": 0.5, "layout": "ep=8,zero=1", "hardware": "b200"},
    ],
)
def test_the_printed_lines_carry_every_option_that_changes_the_run(model, monkeypatch, options, from_run_file):
    experts = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 4}
    model.write_text(json.dumps(LLAMA_8B | experts))
    monkeypatch.chdir(model.parent.parent)
    (folder := model.parent.parent / "sub folder").mkdir(exist_ok=True)
    (folder / "#ours.yaml").write_text("like: h200\nbf16_flops: 500e12")
    run_file = write_run(model, moe={"dispatch": "dedup"} if "dispatch" in options else {})
    options = {"global_batch": 96, "layout": "tp=2", "tokens": "1T"} | options
    (asked,) = plan(run_file if from_run_file else model, **options)["plans"]
    (pasted,) = plan(merged(run_file, asked["run_file"]), tokens="1T")["plans"]
    assert pasted | {"run_file": None} == asked | {"run_file": None}


def test_the_printed_lines_keep_a_batch_ramp_and_make_equal_nodes(model):
    ramp = [{"from_tokens": 0, "batch": 12}, {"from_tokens": 8192 * 120, "batch": 48}]
    run_file = write_run(model, train={"global_batch": ramp})
    found = plan(run_file, hardware="h200", gpus=12)
    job = resolve_job(load_run(merged(run_file, found["plans"][0]["run_file"])))
    assert (job.run.cluster.nodes, job.layout.ranks, list(job.timeline.batches)) == (2, 12, [12, 48])
    assert any("--gpus-per-node 6" in note for note in found["notes"])


def test_a_layout_that_leaves_devices_idle_is_still_planned_across_its_nodes(model):
    run_file = write_run(model, layout={"dp": 8}, cluster={"nodes": 2, "hardware": "h200"})
    spread, together = plan(run_file)["plans"], plan(run_file, ["cluster.nodes=1"])["plans"]
    assert spread == plan(run_file, ["cluster.ranks_per_node=4"])["plans"]
    assert spread[0]["step_seconds"] > together[0]["step_seconds"]


def test_a_device_with_a_lower_peak_is_planned_slower_and_as_an_extrapolation(model):
    (h20 := model.with_name("h20.yaml")).write_text("like: h100-sxm\nbf16_flops: 148e12")
    options = CLUSTER | {"layout": "dp=16", "micro_batch": 1}
    (usual,), (slow,) = plan(model, **options)["plans"], plan(model, **options | {"hardware": h20})["plans"]
    assert slow["time_seconds"]["matmul"] == pytest.approx(usual["time_seconds"]["matmul"] * 989 / 148, rel=0.1)
    assert usual["mfu"] < slow["mfu"] < 0.8
    assert not usual["trust"]["extrapolation"] and "bf16_flops is 148 TFLOP/s" in slow["trust"]["extrapolation"][0]


@pytest.mark.parametrize(
    "layout",
    [
        "tp=2,pp=4,zero=1,recompute=full,offload=optimizer+activations",
        "layout.TP = 2 layout.pp=4, offload=[activations, optimizer], recompute=Full,zero=1,",
        {"tp": 2, "pp": 4, "zero": 1, "recompute": "full", "offload": ["optimizer", "activations"]},
    ],
)
def test_a_given_layout_is_costed_exactly(model, layout):
    (costed,) = plan(model, **CLUSTER, layout=layout, micro_batch=2)["plans"]
    asked = {"tp": 2, "pp": 4, "zero": 1, "recompute": "full", "offload": ["optimizer", "activations"]}
    assert costed["layout"] == asked | {"dp": 2, "replicas": 1, "cp": 1, "ep": 1, "schedule": "1f1b", "chunks": 1}
    assert costed["micro_batch"] == 2


def test_a_given_layout_that_does_not_fit_is_kept_and_a_safe_one_is_named(model):
    found = plan(model, **CLUSTER, layout="zero=0")
    assert [(each["layout"]["zero"], each["verdict"]) for each in found["plans"]] == [(0, "oom")]
    layout, micro_batch = re.search(r"(dp=\S+) with micro-batch (\d+)", found["advice"][-1]).groups()
    assert plan(model, **CLUSTER, layout=layout, micro_batch=micro_batch)["plans"][0]["verdict"] == "safe"


def test_a_layout_that_does_not_fit_says_why_and_which_one_setting_would_cure_it(model):
    options = CLUSTER | {"layout": {"tp": 8, "pp": 2, "zero": 1}, "micro_batch": 16}
    found = make_plans(make_request(model, [], options))
    assert re.search("does not fit.*activations.*several micro-batches.*recompute=none", render_text(found, 400))
    cures = re.findall(r"With ([\w-]+)[ =](\w+) this layout is (\w+)", " ".join(found.advice))
    assert {key for key, _, verdict in cures if verdict == "safe"} == {"micro-batch", "recompute"}
    for key, value, verdict in cures:
        change = {"micro_batch": value} if key == "micro-batch" else {"layout": options["layout"] | {key: value}}
        assert plan(model, **options | change)["plans"][0]["verdict"] == verdict


@pytest.mark.parametrize(
    ("override", "ranks", "copies"),
    [("seed=0", 8, 2), ("cluster.nodes=2", 16, 4), ("cluster.spares=1", 8, 4), ("checkpoint.snapshots=false", 8, 0)],
)
def test_snapshots_are_counted_as_the_run_would_keep_them(model, override, ranks, copies):
    found = plan(write_run(model, train={"micro_batch": 1}), [override], hardware="h100-sxm")
    assert found["plans"][0]["host_bytes"]["snapshots"] == copies * 12 * found["parameters"] // ranks


@pytest.mark.parametrize(("share", "without"), [(0.49, False), (0.51, True)])
def test_snapshots_may_take_half_of_the_hosts_memory(model, share, without):
    host = int(3 * 12 * 8_030_261_248 / share)  # Two snapshots, and the saver's pinned copy.
    (hardware := model.with_name("host.yaml")).write_text(f"like: h200\nhost_memory_bytes: {host}")
    notes = plan(model, hardware=hardware, layout="dp=8", micro_batch=1)["notes"]
    assert any("will go without" in note for note in notes) == without


def test_when_nothing_fits_every_remedy_works(model, tmp_path):
    (tmp_path / "small.yaml").write_text(
        "like: h100-sxm\nmemory_bytes: 24e9\ndevices_per_node: 2\nhost_memory_bytes: 1e9"
    )
    options = {"hardware": tmp_path / "small.yaml", "gpus": 2, "seq_len": 1024, "global_batch": 16}
    found = plan(model, **options)
    assert not found["fits"] and found["plans"][0]["verdict"] == "oom"
    remedies = dict(re.search(r"--(\S+) (\S+)\.$", text).groups() for text in found["advice"])
    assert {"gpus", "hardware"} <= remedies.keys()
    for key, value in remedies.items():
        assert plan(model, **options | {key.replace("-", "_"): value})["plans"][0]["verdict"] == "safe"


def test_an_awkward_count_is_planned_and_a_faster_smaller_one_is_named(model):
    found = plan(model, **CLUSTER | {"gpus": 17, "global_batch": 16})
    assert found["gpus"] == 17 and any("--gpus 16" in text for text in found["advice"])


def test_a_run_file_gives_the_cluster_the_batch_and_the_budget(model):
    ramp = [{"from_tokens": 0, "batch": 16}, {"from_tokens": 8192 * 160, "batch": 48}]
    run_file = write_run(model, train={"global_batch": ramp}, layout="auto", cluster={"nodes": 3, "ranks_per_node": 4})
    found = plan(run_file, ["train.steps=20"], hardware="b200")
    assert (found["gpus"], found["global_batch"], found["tokens"]) == (12, 48, 8192 * (160 + 480))
    assert len(found["plans"]) > 1


@pytest.mark.parametrize("mean", [0.05, 0.4])
def test_a_kind_of_run_that_is_predicted_poorly_gets_ratios_and_no_times(model, monkeypatch, mean):
    request = make_request(model, [], CLUSTER | {"layout": "tp=1", "tokens": "1T"})
    workload, hardware = request.space.workload, request.space.hardware
    sizes, features = error_bounds.run_traits(workload, request.layout, hardware)
    seen = {"runs": 50, "mean": mean, "tail": mean, "features": features, "slowest_rail": None}
    seen["sizes"] = {name: (size, size) for name, size in sizes.items()}
    monkeypatch.setattr(
        error_bounds, "validated", lambda: {error_bounds.run_kind(workload, request.layout, hardware): seen}
    )
    found = make_plans(request)
    text, passed = render_text(found, 400), mean < error_bounds.MAX_MEAN_ERROR
    assert f"{mean:.1%}" in text
    assert ["tokens/s" in text, "$" in text, "ratios only" not in text] == [passed] * 3
    assert bool(found.to_json()["plans"][0]["forecast"]) == passed


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"gpus": 0}, "--gpus"),
        ({"gpus": "1e9"}, "--gpus"),
        ({"seq_len": "long"}, "--seq-len"),
        ({"tokens": "1.5"}, "--tokens"),
        ({"price": "nan"}, "--price"),
        ({"micro_batch": 65}, "--global-batch"),
        ({"hardware": "h100"}, "h100-sxm"),
        ({"gpu": 8}, "gpus"),
        ({"layout": "tp=3"}, "nearest layout"),
        ({"layout": "tp=2,tp=4"}, "twice"),
        ({"layout": "tp"}, "key=value"),
        ({"layout": "recompte=full"}, "recompute"),
        ({"layout": "zero=4"}, "from 0 to 3"),
        ({"layout": "ep=2"}, "has none"),
        ({"layout": "tp=2", "fix": "pp=1"}, "one of them"),
        ({"fix": "tp=5"}, "tp=5"),
    ],
)
def test_bad_input_is_named(model, options, named):
    with pytest.raises(InputError, match=named):
        plan(model, **CLUSTER | options)


def test_the_command_refuses_with_one_message(model, tmp_path):
    assert "phalanx doctor" in refusal("plan", model, "--hardware", "local", env={"XDG_CACHE_HOME": str(tmp_path)})
    assert ".html" in refusal("plan", model, "--out", model)
    assert json.loads(model.read_text()) == LLAMA_8B

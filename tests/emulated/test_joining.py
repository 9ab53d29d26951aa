"""What is in place when a rank makes its process groups, and ranks that share one GPU."""

import json
import os

import pytest
from support import warm
from support.command import events, phalanx, refusal, write_tiny_run
from support.emulated_cuda import environment, faults, read_findings

# NCCL reads both of these as a group is made, so they are noted at that moment.
SPY = """
import json, os, sys

if any("phalanx.runtime.process.fork_server" in word for word in sys.orig_argv):
    import torch

    c10d = torch.distributed.distributed_c10d
    make_group = c10d._new_process_group_helper

    def spy(*args, **kwargs):
        state = [torch.are_deterministic_algorithms_enabled(), os.environ.get("NCCL_HOSTID")]
        with open(os.environ["GROUPS_MADE"], "a") as file:
            file.write(json.dumps(state) + "\\n")
        return make_group(*args, **kwargs)

    c10d._new_process_group_helper = spy
"""
ON_GPU = ("train.device=cuda", "train.steps=3", "layout.tp=2", "layout.dp=1")


def test_ranks_share_a_gpu_only_when_asked_and_every_group_is_made_in_deterministic_mode(tmp_path):
    run_file, report, groups = write_tiny_run(tmp_path), tmp_path / "findings", tmp_path / "groups"
    (tmp_path / "spy").mkdir()
    (tmp_path / "spy" / "sitecustomize.py").write_text(SPY)
    one_gpu = environment(devices=1, report=report) | {"GROUPS_MADE": str(groups)}
    one_gpu["PYTHONPATH"] += f"{os.pathsep}{tmp_path / 'spy'}"

    assert "--share-gpu" in refusal("train", run_file, *ON_GPU, env=one_gpu)
    phalanx("train", run_file, *ON_GPU, "--share-gpu", env=one_gpu)
    warm.phalanx("train", run_file, "train.steps=3", f"run_dir={tmp_path / 'on_cpu'}")

    (start,) = events(tmp_path / "run", "start")
    assert start["device"] == "cuda" and len(start["workers"]) == 2
    shared, on_cpu = ([step["loss"] for step in events(tmp_path / name, "step")] for name in ("run", "on_cpu"))
    assert len(shared) == 3 and shared == pytest.approx(on_cpu, rel=1e-4)
    deterministic, hosts = zip(*map(json.loads, groups.read_text().splitlines()), strict=True)
    assert all(deterministic) and len(deterministic) > 4
    assert len(set(hosts)) == 2 and None not in hosts
    assert not faults(read_findings(report))


@pytest.mark.parametrize("command", ["train", "verify"])
def test_sharing_is_refused_where_no_gpu_would_be_used(command, tmp_path):
    assert "this run would use none" in refusal(command, write_tiny_run(tmp_path), "--share-gpu")


def test_a_misspelt_variable_is_refused(tmp_path):
    variables = os.environ | {"PHALANX_SHARE_GPU": "please"}
    assert "PHALANX_SHARE_GPU is 'please'" in refusal("train", write_tiny_run(tmp_path), env=variables)

import socket
from pathlib import Path

import pytest

from phalanx.runtime.process.environment import (
    ALLOCATOR_VARIABLES,
    NO_WATCHDOG_ABORTS,
    agent_environment,
    rank_environment,
)

CACHE = "TORCHINDUCTOR_CACHE_DIR"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    for name in (CACHE, "NCCL_ASYNC_ERROR_HANDLING", *ALLOCATOR_VARIABLES, *NO_WATCHDOG_ABORTS):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_nodes_with_one_home_folder_never_share_a_compile_cache(monkeypatch, tmp_path):
    folders = []
    for host in ("gpu-1", "gpu-2"):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        assert agent_environment(host)[CACHE] == rank_environment(one_node=False)[CACHE]
        folders += [Path(agent_environment(node)[CACHE]) for node in (host, "a", "b", "../..")]
    assert len(set(folders)) == 8
    assert all(folder.is_dir() and folder.parent == tmp_path / "phalanx" / "compile" for folder in folders)
    monkeypatch.setenv(CACHE, "/mine")
    assert agent_environment("a")[CACHE] == rank_environment(one_node=True)[CACHE] == "/mine"


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"])
@pytest.mark.parametrize("value", ["max_split_size_mb:128", ""])
def test_segments_are_expandable_unless_the_user_has_set_the_allocator(monkeypatch, name, value):
    assert rank_environment(one_node=True)["PYTORCH_ALLOC_CONF"] == "expandable_segments:True"
    monkeypatch.setenv(name, value)
    assert not any("ALLOC_CONF" in each for each in rank_environment(one_node=True))


def test_the_watchdog_is_kept_from_aborting_only_under_an_agent_and_unless_the_user_says_otherwise(monkeypatch):
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    assert agent_environment("a")[name] == "0" and name not in rank_environment(one_node=False)
    monkeypatch.setenv("NCCL_ASYNC_ERROR_HANDLING", "1")
    assert name not in agent_environment("a")
    monkeypatch.delenv("NCCL_ASYNC_ERROR_HANDLING")
    monkeypatch.setenv(name, "3")
    assert agent_environment("a")[name] == "3"

"""The search, against trying everything."""

import random
from dataclasses import replace
from itertools import product

import pytest

from phalanx.plan.cluster.hardware import load_hardware
from phalanx.plan.memory.estimate import SAFE_SHARE, estimate_memory
from phalanx.plan.search.search import Search
from phalanx.plan.search.space import SearchSpace
from phalanx.plan.time.step_time import step_time
from phalanx.plan.workload import Workload
from phalanx.spec.layout.layout import Layout
from phalanx.spec.layout.rules import layout_problem
from phalanx.spec.model.shape import ModelShape, MoeShape

DENSE = ModelShape("llama", vocab=32_000, hidden=2048, layers=8, heads=16, kv_heads=4, head_dim=128, mlp_width=7168)
SPARSE = replace(DENSE, family="mixtral", experts=MoeShape(4, 2, 4096, tuple(range(8)), balance_weight=0.01))
PIPELINES = [("gpipe", 1), ("1f1b", 1), ("dualpipe", 2), *product(("interleaved", "zero-bubble"), (1, 2, 3, 4))]


def every_choice(space):
    """Written out plainly, apart from the search's own list."""
    factors = [n for n in range(1, space.ranks + 1) if space.ranks % n == 0]
    for dp, tp, pp, cp, ep in product(factors, repeat=5):
        if dp * tp * pp * cp != space.ranks or cp > space.workload.seq_len // 256:
            continue
        for (schedule, chunks), zero, recompute in product(
            PIPELINES if pp > 1 else [("1f1b", 1)], (0, 1, 2, 3) if pp == 1 else (1,), ("none", "selective", "full")
        ):
            layout = Layout(dp, zero, 1, tp, pp, cp, ep, schedule, chunks, recompute)
            if layout_problem(space.workload.shape, layout) is None:
                share = -(-space.workload.global_batch // dp)
                yield from ((layout, size) for size in range(1, share + 1) if share % size == 0)


def random_space(seed):
    pick = random.Random(seed).choice
    hardware = replace(
        load_hardware(pick(["a100-40gb", "h100-sxm", "max-1550"])),
        memory_bytes=pick([4, 6, 10, 40]) * 2**30,
        devices_per_node=pick([2, 4]),
    )
    workload = Workload(pick([DENSE, DENSE, SPARSE]), pick([512, 2048, 8192]), pick([4, 9, 16]))
    return SearchSpace(workload, hardware, pick([4, 5, 6, 8]))


@pytest.mark.parametrize("seed", [*range(12), 73])
def test_nothing_that_fits_is_faster_than_the_first_plan(seed):
    space = random_space(seed)
    workload, limit = space.workload, SAFE_SHARE * space.device_bytes
    by_time = sorted(every_choice(space), key=lambda choice: step_time(workload, *choice, space.hardware).seconds)
    fastest = next((choice for choice in by_time if estimate_memory(workload, *choice).total <= limit), None)
    found = Search(space).fastest(3, SAFE_SHARE)
    assert all(estimate_memory(workload, *choice).total <= limit for choice in found)
    if fastest:
        times = [step_time(workload, *choice, space.hardware).seconds for choice in found]
        assert times == sorted(times)
        assert times[0] <= 1.001 * step_time(workload, *fastest, space.hardware).seconds


@pytest.mark.parametrize("ranks", [1, 3, 7, 13, 24, 61, 250])
@pytest.mark.parametrize("shape", [DENSE, SPARSE], ids=["dense", "sparse"])
def test_any_count_of_devices_gets_layouts_that_the_engine_accepts(shape, ranks):
    found = Search(SearchSpace(Workload(shape, 2048, 100), load_hardware("h100-sxm"), ranks)).best(4)
    assert found
    assert all(layout.ranks == ranks and layout_problem(shape, layout) is None for layout, _ in found)


def test_fixed_settings_hold_in_every_plan():
    fixed = {"pp": 2, "schedule": "gpipe", "recompute": "full", "zero": 0}
    found = Search(
        SearchSpace(Workload(DENSE, 2048, 32), load_hardware("h100-sxm"), 8, micro_batch=2, fixed=fixed)
    ).best(9)
    assert len(found) == 6  # The ways to lay dp, cp and tp over four ranks.
    assert all(vars(layout).items() >= fixed.items() and micro_batch == 2 for layout, micro_batch in found)


def test_offload_is_the_last_resort_and_needs_room_on_the_host():
    roomy = SearchSpace(Workload(DENSE, 512, 8), load_hardware("h100-sxm"), 1)
    small = replace(roomy, hardware=replace(roomy.hardware, memory_bytes=4 * 2**30))
    no_host = replace(small, hardware=replace(small.hardware, host_memory_bytes=2**28))
    assert not Search(roomy).best(1)[0].layout.offload
    assert Search(small).best(1)[0].layout.offload
    assert not Search(no_host).best(1)

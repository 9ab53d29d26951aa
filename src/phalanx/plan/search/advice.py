"""What to change when nothing fits, or when a nearby choice is better. Each remedy is found by a search of its own."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from phalanx.plan.cluster.hardware import hardware_names, load_hardware
from phalanx.plan.memory.estimate import SAFE_SHARE, verdict
from phalanx.plan.output.units import counted, size
from phalanx.plan.search.search import Choice, Search
from phalanx.plan.search.space import SearchSpace, divisors

WORTH_SAYING = 1.05
"""Smaller gains are inside the model's error."""
SHORTEST_SEQ_LEN = 128
MOST_DEVICES_ADVISED = 2**16


def spelt(choice: Choice) -> str:
    return f"{choice.layout.describe()} with micro-batch {choice.micro_batch}"


def nearest_fits(space: SearchSpace, choice: Choice) -> Iterator[str]:
    """For a layout that does not fit: each setting that would make it fit alone, on the same axes."""
    search, (layout, micro_batch) = Search(space), choice
    changes = [
        [(f"micro-batch {rows}", Choice(layout, rows)) for rows in reversed(divisors(micro_batch)[:-1])],
        [(f"zero={zero}", Choice(replace(layout, zero=zero), micro_batch)) for zero in range(layout.zero + 1, 4)],
        [(f"recompute={way}", Choice(replace(layout, recompute=way), micro_batch)) for way in ("selective", "full")],
    ]
    for options in changes:
        for name, changed in options:
            needs = search.memory(*changed)
            if (found := verdict(needs, space.device_bytes)) != "oom":
                time = search.seconds(*changed) / search.seconds(*choice)
                yield f"With {name} this layout is {found}: {size(needs.total)}, and {time:.2f}x the step time."
            if found == "safe":
                break


def what_would_fit(space: SearchSpace) -> Iterator[str]:
    """Changes, each of which makes a safe layout by itself."""
    workload, hardware = space.workload, space.hardware
    free = replace(space, micro_batch=None, fixed={})
    search = Search(free)
    if free != space and (found := search.fastest(1, SAFE_SHARE) or search.fastest(1, SAFE_SHARE, offload=True)):
        yield f"On the same devices, {spelt(found[0])} is safe."
        return
    remedies = []
    larger = [replace(free, ranks=count) for count in _round_counts(space) if not hardware.on_cpu]
    if fit := _first_safe(larger):
        remedies.append(f"{counted(fit.ranks, 'device')} would be safe: --gpus {fit.ranks}.")
        if fit := _first_safe(larger[: larger.index(fit)], offload=True):
            remedies.append(f"{counted(fit.ranks, 'device')} would be safe by offloading: --gpus {fit.ranks}.")
    others = sorted((load_hardware(name) for name in hardware_names() if name != "local"), key=lambda h: h.memory_bytes)
    roomier = (replace(free, hardware=other) for other in others if other.memory_bytes > space.device_bytes)
    if not hardware.on_cpu and (fit := _first_safe(roomier)):
        name, room = fit.hardware.name, size(fit.device_bytes)
        remedies.append(f"As many devices of {room} would be safe: --hardware {name}.")
    lengths = (
        workload.seq_len >> halvings for halvings in range(1, 31) if workload.seq_len >> halvings >= SHORTEST_SEQ_LEN
    )
    if fit := _first_safe(replace(free, workload=replace(workload, seq_len=length)) for length in lengths):
        remedies.append(
            f"Sequences of {fit.workload.seq_len:,} tokens would be safe: --seq-len {fit.workload.seq_len}."
        )
    if not remedies:
        needed = search.memory(*search.leanest()).total / SAFE_SHARE
        where = f"a machine with {size(needed * space.ranks)}" if hardware.on_cpu else f"devices of {size(needed)}"
        remedies.append(f"It would take {where}, or a smaller model.")
    yield from remedies


def faster_but_tight(search: Search, seconds: float) -> Iterator[str]:
    for choice in search.fastest(1, 1.0, under=seconds / WORTH_SAYING):
        share = search.memory(*choice).total / search.space.device_bytes
        gain = seconds / search.seconds(*choice)
        yield f"{spelt(choice)} is {gain:.2f}x as fast, but tight: it takes {share:.0%} of the memory."


def faster_layout(search: Search, seconds: float) -> Iterator[str]:
    for choice in search.fastest(1, SAFE_SHARE, under=seconds / WORTH_SAYING):
        gain = seconds / search.seconds(*choice)
        yield f"{spelt(choice)} is {gain:.2f}x as fast. --layout auto ranks the others."


def fewer_devices(space: SearchSpace, seconds: float) -> Iterator[str]:
    """An awkward count can be slower than a rounder one below it."""
    per_node = space.hardware.devices_per_node
    whole_nodes = space.ranks // per_node * per_node
    if space.hardware.on_cpu or whole_nodes == space.ranks:
        return
    fewer = whole_nodes or 1 << space.ranks.bit_length() - 1
    search = Search(replace(space, ranks=fewer))
    for choice in search.fastest(1, SAFE_SHARE, under=seconds) if fewer < space.ranks else []:
        gain = seconds / search.seconds(*choice)
        yield f"{fewer:,} of the {space.ranks:,} devices would be {gain:.2f}x as fast as all: --gpus {fewer}."


def _round_counts(space: SearchSpace) -> list[int]:
    """Larger clusters that people rent: half a node, and 1, 2, 3, 4, 6, 8, 12 and more nodes."""
    per_node = space.hardware.devices_per_node
    most = MOST_DEVICES_ADVISED if space.hardware.rail_link else per_node
    counts = {per_node // 4, per_node // 2, *(per_node * odd << power for odd in (1, 3) for power in range(16))}
    return sorted(count for count in counts if space.ranks < count <= most)


def _first_safe(spaces: Iterable[SearchSpace], offload: bool = False) -> SearchSpace | None:
    return next((space for space in spaces if Search(space).anything_is_safe(offload)), None)

"""What to change when nothing fits, or when a nearby choice is better. Each remedy is found by a search of its own."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from phalanx.plan.hardware import hardware_names, load_hardware
from phalanx.plan.memory import SAFE_SHARE
from phalanx.plan.search import Choice, Search
from phalanx.plan.space import Space
from phalanx.plan.units import counted, size
from phalanx.spec.run import MOST_RANKS

WORTH_SAYING = 1.05
"""Smaller gains are inside the model's error."""
SHORTEST_SEQ_LEN = 128


def spelt(choice: Choice) -> str:
    return f"{choice.layout.describe()} with micro-batch {choice.micro_batch}"


def what_would_fit(space: Space) -> Iterator[str]:
    """Changes, each of which makes a safe layout by itself."""
    work, hardware = space.work, space.hardware
    free = replace(space, micro_batch=None, fixed={})
    if free != space and (found := Search(free).best(1)) and _is_safe(free, found[0]):
        yield f"On the same devices, {spelt(found[0])} is safe."
        return
    remedies = []
    if not hardware.on_cpu and hardware.rail_link:
        nodes = -(-space.ranks // hardware.devices_per_node)
        counts = (hardware.devices_per_node * 2**power for power in range((nodes - 1).bit_length(), 21))
        larger = (replace(free, ranks=count) for count in counts if space.ranks < count <= min(MOST_RANKS, 2**16))
        if fit := _first_safe(larger):
            remedies.append(f"{counted(fit.ranks, 'device')} would be safe: --gpus {fit.ranks}.")
    others = sorted((load_hardware(name) for name in hardware_names() if name != "local"), key=lambda h: h.memory_bytes)
    roomier = (replace(free, hardware=other) for other in others if other.memory_bytes > space.device_bytes)
    if not hardware.on_cpu and (fit := _first_safe(roomier)):
        name, room = fit.hardware.name, size(fit.device_bytes)
        remedies.append(f"As many devices of {room} would be safe: --hardware {name}.")
    lengths = (work.seq_len >> halvings for halvings in range(1, 31) if work.seq_len >> halvings >= SHORTEST_SEQ_LEN)
    if fit := _first_safe(replace(free, work=replace(work, seq_len=length)) for length in lengths):
        remedies.append(f"Sequences of {fit.work.seq_len:,} tokens would be safe: --seq-len {fit.work.seq_len}.")
    if not remedies and (search := Search(free)).grids:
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


def fewer_devices(space: Space, seconds: float) -> Iterator[str]:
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


def _first_safe(spaces: Iterable[Space]) -> Space | None:
    return next((space for space in spaces if Search(space).anything_fits(SAFE_SHARE)), None)


def _is_safe(space: Space, choice: Choice) -> bool:
    return Search(space).memory(*choice).total <= SAFE_SHARE * space.device_bytes

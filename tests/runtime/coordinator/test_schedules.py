"""Seeded random schedules of faults. `PHALANX_SCHEDULES=5000` runs more of them."""

import os
from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest
from support import simulated_ranks
from support.simulated_fleet import Fleet, Setting

from phalanx.runtime.agent import state
from phalanx.runtime.coordinator import coordinator, generation, snapshot_tracker
from phalanx.runtime.coordinator.snapshot_tracker import complete_snapshots
from phalanx.runtime.coordinator.state import TRANSITIONS, State
from phalanx.runtime.protocol import LEASE_SECONDS

SCHEDULES = int(os.environ.get("PHALANX_SCHEDULES", 80))
FAULTS = 25
SIZES = [(1,), (1,), (2,), (1, 2), (3,), (1, 2, 3), (2, 4), (1, 2, 4), (3, 4, 5)]
SECONDS = [0.5, 3, 7.5, 9, 10.5, 13, 25]
"""On both sides of the lease and of the time in which a node is lost."""


def inject_fault(fleet, random):
    living = [machine for machine in fleet.machines.values() if machine.alive]
    if not living:
        return
    victim = fleet.coordinator if fleet.coordinator in living and random.random() < 0.25 else random.choice(living)
    some, seconds = random.sample(living, random.randint(1, len(living))), random.choice(SECONDS)
    match random.choice(["die", "die", "cut", "cut", "split", "freeze", "suspend", "reset", "signal", "rank", "rank"]):
        case "die":
            victim.die(powered=random.random() < 0.5)
        case "cut":
            fleet.cut_off([victim], seconds)
        case "split":
            fleet.cut_off(some, seconds)
        case "freeze":
            fleet.freeze(victim, seconds)
        case "suspend":
            for machine in some:
                fleet.freeze(machine, seconds)
        case "reset":
            for machine in some:
                fleet.reset_connection(machine)
        case "signal":
            for machine in random.choice([[victim], some]):
                machine.signal()
        case "rank" if victim.running:
            rank = random.choice(victim.workers.ranks)
            if kind := random.choice(["death", "death", "error", None]):
                victim.workers.fail(rank, kind)
            else:
                victim.workers.stuck = rank


def play(seed):
    random = Random(seed)
    sizes = random.choice(SIZES)
    setting = Setting(
        sizes,
        spares=random.randint(sizes == (1,), 2),
        steps=random.choice([60, 200, 400]),
        save_every=random.choice([25, 1000]),
        noise=random.choice([0, 0.05, 0.25]),
        sees_dead_peers=random.random() < 0.7,
        link_seconds=random.choice([LEASE_SECONDS, 30]),
    )
    fleet = Fleet(setting, seed)

    def finished():
        return fleet.lease.holder == "finished"

    def revive_and_see():
        for name in fleet.machines:
            fleet.boot(name)
        return finished()

    for _ in range(FAULTS):
        if fleet.run(random.choice([0, 0.25, 0.5, 1, 3, 6, 12, 25]), finished):
            break
        inject_fault(fleet, random)
        for name in fleet.machines:
            if random.random() < 0.6:
                fleet.boot(name)
    assert finished() or fleet.run(300, revive_and_see), f"never finished: {fleet.log[-3:]}"
    assert fleet.saved_step == setting.steps == fleet.events("done")[-1]["step"]
    # Only ranks that really fail again and again may end the job.
    assert all("without passing step" in each.message for each in fleet.outcomes if each.status == "failed")
    return fleet


def test_any_schedule_keeps_the_invariants_and_the_run_finishes(monkeypatch):
    kinds, sources, resized, taken = set(), set(), set(), set()
    enter = coordinator.Coordinator._enter

    def note_transition(self, state):
        taken.add((self.state, state))
        enter(self, state)

    monkeypatch.setattr(coordinator.Coordinator, "_enter", note_transition)
    for seed in range(SCHEDULES):
        try:
            fleet = play(seed)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
        kinds |= {incident["kind"] for incident in fleet.events("incident")}
        starts = fleet.events("start")
        sources |= {start["restored_from"] for start in starts}
        resized |= {b["nodes"] > a["nodes"] for a, b in pairwise(starts) if a["nodes"] != b["nodes"]}
    assert kinds >= {"lost", "death", "error", "stuck"}
    assert sources == {"memory", "disk"}
    assert resized == {True, False}
    untaken = {(before, after) for before in State for after in TRANSITIONS[before]} - taken
    assert untaken <= {(State.STARTING, State.STOPPING)}  # That needs a lost folder, which test_coordinator.py has.


def test_a_seed_gives_one_history():
    assert play(3).log == play(3).log


def any_generation_will_do(nodes):
    nodes = list(nodes)
    newest = max((node.generation for node in nodes), default=0)
    return complete_snapshots(
        replace(node, snapshot_shards=[replace(shard, generation=newest) for shard in node.snapshot_shards])
        for node in nodes
    )


BUGS = {
    "no lease": (state, "LEASE_SECONDS", 1e9, "two live generations"),
    "no wait for the ranks to die": (coordinator, "LOST_SECONDS", 2.5, "two live generations"),
    "shards matched by step alone": (snapshot_tracker, "complete_snapshots", any_generation_will_do, "mixed state"),
    "the older snapshot": (
        snapshot_tracker,
        "complete_snapshots",
        lambda nodes: complete_snapshots(nodes)[::-1],
        "old",
    ),
    "the whole snapshot overwritten": (simulated_ranks, "buffer_to_overwrite", lambda pair, keep: 0, "old state"),
    "no watch": (generation.Generation, "check_members", lambda self: False, "never finished"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_checks_catch_a_planted_bug(bug, monkeypatch):
    *planted, complaint = BUGS[bug]
    monkeypatch.setattr(*planted)
    with pytest.raises(AssertionError, match=f"^{complaint}"):
        for seed in range(SCHEDULES):
            play(seed)

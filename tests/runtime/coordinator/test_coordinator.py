"""What the coordinator does in each kind of trouble, on the simulated fleet."""

from dataclasses import replace

import pytest
from support.simulated_fleet import Fleet, Setting, follower, next_start, training
from support.simulated_ranks import RANKS

from phalanx.events.log import ENDED_THE_JOB
from phalanx.runtime.coordinator.coordinator import Coordinator
from phalanx.runtime.coordinator.rendezvous_timer import FIRST_RENDEZVOUS_SECONDS, ElasticConfig
from phalanx.runtime.coordinator.state import State
from phalanx.runtime.protocol import LOST_SECONDS, Heartbeat, SnapshotShardId

SEEDS = range(6)
"""They decide which node is the coordinator, and who hears what first."""


def crash(machine):
    machine.workers.fail(machine.workers.ranks[-1], "death")


def test_an_undisturbed_run_has_one_start_and_no_incident():
    fleet = training(2, 4, spares=1, steps=100, noise=0.2)
    assert fleet.run(60, lambda: not any(machine.alive for machine in fleet.machines.values()))
    assert [start["nodes"] for start in fleet.events("start")] == [4]
    assert fleet.events("incident") == []
    assert [outcome.status for outcome in fleet.outcomes] == ["finished"]


def test_a_crash_restarts_everyone_in_place_from_memory():
    fleet = training(3, spares=1)
    before, step = fleet.members, fleet.ranks.step
    crash(before[1])
    start = next_start(fleet, seconds=3)
    assert fleet.members == before
    assert start["restored_from"] == "memory" and start["step"] > step - 10
    [incident] = fleet.events("incident")
    assert (incident["cause"], incident["rank"], incident["node"]) == ("crash", 2 * RANKS - 1, before[1].name)


def test_a_hang_is_put_down_to_the_stuck_rank():
    fleet = training(3)
    fleet.members[2].workers.stuck = 2 * RANKS
    next_start(fleet)
    assert [(each["cause"], each["rank"]) for each in fleet.events("incident")] == [("hang", 2 * RANKS)]


@pytest.mark.parametrize("powered", [True, False])
@pytest.mark.parametrize("node_rank", range(3))
def test_a_spare_takes_any_lost_place_the_coordinators_too(node_rank, powered):
    fleet = training(3, spares=1, seed=1)
    before = fleet.members
    assert fleet.coordinator in before
    [spare] = set(fleet.machines.values()) - set(before)
    before[node_rank].die(powered)
    start = next_start(fleet, seconds=4 if powered else LOST_SECONDS + 3)
    assert fleet.members == [*before[:node_rank], spare, *before[node_rank + 1 :]]
    assert start["restored_from"] == "memory"
    [incident] = fleet.events("incident")
    assert (incident["cause"], incident["node"], incident["rank"]) == (
        "node_lost",
        before[node_rank].name,
        node_rank * RANKS,
    )
    assert f"node {spare.name} took over" in incident["action"]


def test_the_job_shrinks_and_grows_again():
    fleet = training(2, 4)
    (lost := follower(fleet)).die()
    assert next_start(fleet)["nodes"] == 2
    assert "on 2 of 4 nodes" in fleet.events("incident")[0]["action"]
    fleet.boot(lost.name)
    assert next_start(fleet)["nodes"] == 4
    assert fleet.events("stopped") == []


def test_a_coordinator_that_is_cut_off_gives_way_to_the_others():
    fleet = training(1, 2, 3, 4)
    fleet.cut_off([old := fleet.coordinator], 100)
    start = next_start(fleet)
    assert (start["nodes"], start["restored_from"]) == (3, "memory")
    assert not old.running and fleet.coordinator is not old


def test_a_spare_takes_over_from_a_lone_coordinator_without_waiting():
    fleet = next(fleet for seed in SEEDS if (fleet := training(1, spares=1, seed=seed)).coordinator in fleet.members)
    fleet.coordinator.die()
    assert next_start(fleet, seconds=3)["restored_from"] == "memory"
    assert "took over" in fleet.events("incident")[0]["action"]


@pytest.mark.parametrize(("sizes", "spares"), [((3,), 1), ((2, 3), 0), ((3,), 0)])
def test_one_end_of_a_dead_link_is_left_out_and_if_both_are_needed_it_is_waited_for(sizes, spares):
    fleets = (training(*sizes, spares=spares, seed=seed) for seed in SEEDS)
    fleet = next(each for each in fleets if each.coordinator is not each.members[0])
    ends = set([machine for machine in fleet.members if machine is not fleet.coordinator][:2])
    fleet.connected = lambda one, other: {one, other} != ends
    if spares or len(sizes) > 1:
        assert next_start(fleet, seconds=30)["restored_from"] == "memory"
        [left_out] = ends - set(fleet.members)
        assert f"left out node {left_out.name}" in fleet.events("incident")[-1]["action"]
    else:
        fleet.run(45)
        del fleet.connected
        assert next_start(fleet)["nodes"] == 3
    assert len(fleet.events("incident")) == 2
    assert all(end.name in fleet.events("incident")[-1]["evidence"] for end in ends)


def test_a_blink_of_the_network_loses_no_snapshot():
    fleet = training(1, 2, 4)
    others = [machine for machine in fleet.members if machine is not fleet.coordinator]
    for machine in others:
        fleet.reset_connection(machine)
    for machine in others:
        fleet.freeze(machine, 2)
    assert next_start(fleet)["restored_from"] == "memory"


def test_the_loss_of_both_copies_falls_back_to_disk():
    fleet = training(2, 4, save_every=15)
    fleet.run(1)
    for machine in fleet.members[::2]:
        machine.die()
    start = next_start(fleet)
    assert (start["restored_from"], start["step"]) == ("disk", 15)


def test_a_job_that_is_suspended_whole_accuses_nobody():
    fleet = training(3)
    for machine in fleet.members:
        fleet.freeze(machine, 100)
    fleet.run(120)
    assert fleet.events("incident") == [] and fleet.ranks.step > 80


@pytest.mark.parametrize("seed", SEEDS)
def test_a_node_that_keeps_failing_is_left_out_even_by_the_next_coordinator(seed):
    fleet = training(3, spares=2, seed=seed)
    bad = follower(fleet)
    for _ in range(3):
        assert bad in fleet.members
        crash(bad)
        next_start(fleet)
    assert f"left out node {bad.name}" in fleet.events("incident")[-1]["action"]
    fleet.coordinator.die()
    next_start(fleet)
    assert bad not in fleet.members or not bad.alive


def test_trouble_that_strikes_every_node_alike_does_not_shrink_the_job():
    fleet = training(1, 2, 4)
    for _ in range(3):
        for machine in fleet.members:
            crash(machine)
        assert next_start(fleet)["nodes"] == 4


def test_an_error_that_repeats_ends_the_job_with_its_message_and_saves():
    fleet = training(2, spares=1)
    fleet.bug_at = 40
    assert fleet.run(60, lambda: fleet.outcomes)
    [outcome] = fleet.outcomes
    assert outcome.status == "failed"
    assert outcome.message == f"The run failed 3 times without passing step 39. Rank {RANKS}: error."
    incidents = fleet.events("incident")
    assert incidents[-1]["action"] == ENDED_THE_JOB
    assert incidents[-1]["node"] != incidents[0]["node"], "it was never tried on another node"
    assert fleet.saved_step > 30


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("crashing", [False, True])
def test_a_signal_to_all_saves_and_stops_even_amid_a_crash(crashing, seed):
    fleet = training(2, 3, spares=1, seed=seed)
    step = fleet.ranks.step
    if crashing:
        crash(follower(fleet))
    for machine in fleet.machines.values():
        machine.signal()
    assert fleet.run(20, lambda: not any(machine.alive for machine in fleet.machines.values()))
    assert [outcome.status for outcome in fleet.outcomes] == ["stopped"]
    assert fleet.saved_step >= step - 10 * crashing


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("node_rank", range(2))
def test_a_signal_to_one_node_hands_its_place_to_a_spare(node_rank, seed):
    fleet = training(2, spares=1, seed=seed, noise=0.2)
    (leaving := fleet.members[node_rank]).signal()
    step = fleet.ranks.step
    assert fleet.run(60, lambda: not leaving.alive and fleet.ranks.complete and (fleet.ranks.step or 0) > step + 10)
    assert fleet.outcomes == [] and fleet.saved_step >= step


def test_a_successor_does_not_save_again_what_is_on_disk():
    def launches(saved_step):
        coordinator = Coordinator(ElasticConfig((1,), 1, 1, 600, saved_step=saved_step), "a", 1, now=0)
        held = [SnapshotShardId(generation=1, step=5, ranks=1, rank=0)]
        coordinator.receive(
            Heartbeat(name="a", incarnation="", sent=0, address=("a", 1), fenced_generation=1, snapshot_shards=held), 0
        )
        coordinator.receive(
            Heartbeat(name="b", incarnation="", sent=0, address=("b", 1), fenced_generation=1, leaving="SIGTERM"), 0
        )
        coordinator.receive(replace(coordinator.nodes["a"].heartbeat, sent=1), LOST_SECONDS)
        coordinator.tick(LOST_SECONDS)
        return coordinator.number > 1

    assert launches(saved_step=4) and not launches(saved_step=5)


def test_ranks_that_are_still_starting_are_asked_to_stop_when_the_folder_is_lost():
    coordinator = Coordinator(ElasticConfig((1,), 0, 1, 600), "a", 0, now=0)
    coordinator.receive(Heartbeat(name="a", incarnation="", sent=0, address=("a", 1)), 0)
    coordinator.tick(0)
    assert coordinator.state is State.STARTING and not coordinator.reply("a").stop
    coordinator.lose_folder()
    coordinator.tick(1)
    assert coordinator.state is State.STOPPING and coordinator.reply("a").stop


def test_a_signalled_spare_leaves_alone():
    fleet = training(1, spares=2)
    spare = next(each for each in fleet.machines.values() if each not in [*fleet.members, fleet.coordinator])
    coordinator, now = fleet.coordinator.server.coordinator, fleet.coordinator.clock
    coordinator.receive(replace(coordinator.nodes[spare.name].heartbeat, leaving="SIGTERM", sent=1e9), now)
    coordinator.tick(now)
    assert "has left the job" in coordinator.reply(spare.name).end.message
    assert not coordinator.reply(fleet.members[0].name).stop


def test_a_signal_to_a_node_that_the_job_needs_or_to_a_rank_stops_it():
    for signal in (lambda machine: machine.signal(), lambda machine: setattr(machine.workers, "stop_requested", True)):
        fleet = training(2)
        signal(follower(fleet))
        assert fleet.run(20, lambda: fleet.outcomes)  # noqa: B023
        assert fleet.outcomes[0].status == "stopped" and fleet.saved_step == fleet.ranks.step


@pytest.mark.parametrize("node_rank", range(3))
def test_a_job_that_waits_for_nodes_saves_first_and_goes_on_when_one_comes(node_rank):
    fleet = training(3)
    step, lost = fleet.ranks.step, fleet.members[node_rank]
    lost.die()
    assert fleet.run(30, lambda: fleet.saved_step > step - 10)
    fleet.run(5)
    assert not fleet.outcomes and not fleet.events("stopped")
    fleet.boot(lost.name)
    assert next_start(fleet)["step"] == fleet.saved_step


def test_a_corrupt_state_that_no_rollback_covers_is_not_saved_and_a_diverged_one_is():
    for kind in ("unsound", "run"):
        fleet = training(2)
        workers = fleet.members[1].workers
        workers.fail(workers.ranks[0], kind)
        assert fleet.run(60, lambda: fleet.outcomes)  # noqa: B023
        assert (fleet.outcomes[0].status, fleet.saved_step > 10) == ("failed", kind == "run")


def test_too_few_nodes_are_waited_for_and_then_named():
    fleet = training(3, wait_seconds=40)
    follower(fleet).die()
    assert not fleet.run(39, lambda: fleet.outcomes)
    assert fleet.run(5, lambda: fleet.outcomes)
    assert "Only 2 of the 3 nodes" in fleet.outcomes[0].message
    assert [each["action"] for each in fleet.events("incident")] == ["waiting for nodes"]
    assert [each["text"].split()[0] for each in fleet.events("notice")] == ["Waiting,", "Saved"]


def test_the_first_start_waits_a_while_for_the_whole_job():
    fleet = Fleet(Setting((1, 2)))
    fleet.machines["n1"].die()
    start = next_start(fleet)
    assert start["nodes"] == 1 and start["time"] >= FIRST_RENDEZVOUS_SECONDS


def test_a_second_node_of_one_name_is_refused_until_the_first_is_lost():
    coordinator = Coordinator(ElasticConfig((2,), 0, 1, 600), "a", 1, now=0)
    first, second = (Heartbeat(name="a", incarnation=each, sent=1, address=("a", 1)) for each in "12")
    assert coordinator.receive(first, 0)
    assert not coordinator.receive(second, 1)
    coordinator.tick(LOST_SECONDS + 1)
    assert coordinator.receive(second, LOST_SECONDS + 1)


@pytest.mark.parametrize("node_rank", range(3))
def test_a_spare_replaces_the_node_of_a_stuck_device_at_once(node_rank):
    fleet = training(3, spares=1)
    bad = fleet.members[node_rank]
    bad.workers.stuck, bad.workers.in_a_kernel = bad.workers.ranks[-1], True
    assert next_start(fleet)["restored_from"] == "memory"
    [incident] = fleet.events("incident")
    assert (incident["kind"], incident["rank"], incident["node"]) == ("device", (node_rank + 1) * RANKS - 1, bad.name)
    assert bad not in fleet.members and len(fleet.members) == 3
    assert not any(machine.state.scan_after for machine in fleet.machines.values())


@pytest.mark.parametrize("seed", SEEDS)
def test_a_hang_with_no_suspect_has_the_members_scanned_before_they_run_again(seed):
    fleet = training(3, spares=1, seed=seed, noise=0.1)
    members, hung = fleet.members, fleet.ranks.number
    members[0].workers.stuck = -1  # The job stands, and every rank waits in the same call.
    assert fleet.run(60, lambda: fleet.ranks.number > hung)
    assert [(each["kind"], each.get("node")) for each in fleet.events("incident")] == [("link", None)]
    assert {machine for machine in fleet.machines.values() if machine.state.scan_after == hung} == set(members)


@pytest.mark.parametrize("kind", ["device memory", "host memory"])
def test_running_out_of_memory_blames_no_node_is_not_tried_again_and_loses_no_snapshot(kind):
    fleet = training(2, spares=1)
    step, workers = fleet.ranks.step, fleet.members[1].workers
    workers.fail(workers.ranks[0], kind)
    assert fleet.run(60, lambda: fleet.outcomes)
    [outcome], [incident] = fleet.outcomes, fleet.events("incident")
    assert (outcome.status, outcome.out_of_memory, outcome.nodes) == ("failed", kind, 2)
    assert "node" not in incident and len(fleet.events("start")) == 1
    assert fleet.saved_step > step - 10
    assert not any(each.state.history.strikes for each in fleet.machines.values() if each.state.history)

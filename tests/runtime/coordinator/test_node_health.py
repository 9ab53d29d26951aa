"""Nodes that run on but compute wrongly, slowly or too hot, on the simulated fleet."""

from dataclasses import replace

import pytest
from support.simulated_fleet import Fleet, Setting, follower, next_start, training
from support.simulated_ranks import RANKS

from phalanx.events.log import ENDED_THE_JOB
from phalanx.health.scans import Scan
from phalanx.health.telemetry import TelemetryAnomaly
from phalanx.health.telemetry_summary import summarise

SOUND = Scan("make", "bits", 100.0, on_cpu=False)
FAN = TelemetryAnomaly("chip fan1", "thermal", "Fan 1 has slowed.")


def fail_device(fleet, machine):
    for member in fleet.members:
        member.workers.fail(machine.workers.ranks[-1], "bad device")


def report(fleet, machine, cause, kind, **fields):
    """As rank 0 does. Returns the incident as it is logged."""
    fields = {"cause": cause, "kind": kind, "rank": machine.workers.ranks[-1], "evidence": "Odd.", **fields}
    fleet.members[0].state.log("incident", fields | {"action": "went on"})
    fleet.run(0.5)
    return fleet.events("incident")[-1]


def straggle(fleet, machine, kind="device", seconds_left=1e4):
    return report(fleet, machine, "straggler", kind, slowdown=1.3, lost_share=0.2, seconds_left=seconds_left)


@pytest.mark.parametrize("node_rank", range(3))
@pytest.mark.parametrize(("sizes", "spares"), [((3,), 1), ((2, 3), 0)])
def test_a_bad_device_costs_its_node_its_place_and_the_run_finishes(sizes, spares, node_rank):
    fleet = training(*sizes, spares=spares, seed=1, steps=80)
    bad = fleet.members[node_rank]
    fail_device(fleet, bad)
    start = next_start(fleet, seconds=15)
    assert bad not in fleet.members and start["nodes"] == 2 + spares
    assert start["restored_from"] == "memory"
    assert fleet.run(60, lambda: not any(machine.alive for machine in fleet.machines.values()))
    [incident] = fleet.events("incident")
    assert (incident["cause"], incident["rank"], incident["node"]) == ("corruption", node_rank * RANKS + 1, bad.name)
    assert incident["action"].startswith(f"barred node {bad.name}; ")
    assert len(fleet.events("start")) == 2 and fleet.outcomes[0].status == "finished"
    assert bad.end.status == "failed" and f"Node {bad.name} computes wrongly" in bad.end.message


@pytest.mark.parametrize("seed", range(4))
def test_an_exclusion_outlives_the_coordinator_and_the_excluded_agent(seed):
    fleet = training(1, 2, 3, spares=1, seed=seed)
    fail_device(fleet, bad := follower(fleet))
    next_start(fleet)
    assert not bad.alive
    fleet.coordinator.die()
    fleet.boot(bad.name)
    assert next_start(fleet)["nodes"] == 2
    fleet.run(20)
    assert bad.name not in [machine.name for machine in fleet.members]
    assert fleet.machines[bad.name].end.status == "failed"


@pytest.mark.parametrize("nodes", [1, 2])
def test_with_no_other_node_the_job_ends_and_saves(nodes):
    fleet = training(nodes)
    fail_device(fleet, bad := fleet.members[-1])
    assert fleet.run(10, lambda: fleet.outcomes)
    assert fleet.outcomes[0].status == "failed" and f"without node {bad.name}" in fleet.outcomes[0].message
    assert [incident["action"] for incident in fleet.events("incident")] == [ENDED_THE_JOB]
    assert fleet.saved_step > 10 and len(fleet.events("start")) == 1


def test_a_node_that_is_lost_long_after_an_exclusion_is_still_waited_for():
    fleet = training(3, spares=1)
    fail_device(fleet, follower(fleet))
    next_start(fleet)
    (lost := follower(fleet)).die()
    assert not fleet.run(30, lambda: fleet.outcomes)
    fleet.boot(lost.name)
    assert next_start(fleet)["nodes"] == 3


def test_a_second_flip_replaces_the_node_as_soon_as_there_is_a_spare():
    fleet = training(2)
    first, second = fleet.members
    assert report(fleet, first, "corruption", "transient")["action"] == "went on"
    assert report(fleet, second, "corruption", "transient")["node"] == second.name
    assert "when a spare is ready" in report(fleet, second, "corruption", "transient")["action"]
    fleet.run(10)
    assert len(fleet.events("start")) == 1
    fleet.boot("late")
    start = next_start(fleet)
    assert fleet.members == [first, fleet.machines["late"]] and start["step"] == fleet.saved_step
    assert not fleet.events("stopped")


def test_a_straggler_is_swapped_only_when_that_pays_and_never_back():
    fleet = training(2, spares=2, seed=2)
    slow = follower(fleet)
    assert straggle(fleet, slow, "data")["action"] == "went on"
    assert "would cost" in straggle(fleet, slow, seconds_left=1)["action"]
    fleet.run(5)
    assert len(fleet.events("start")) == 1

    before = fleet.members
    assert f"replaced node {slow.name}" in straggle(fleet, slow)["action"]
    fleet.run(5)
    [newcomer] = set(fleet.members) - set(before)
    assert "in this place too" in straggle(fleet, newcomer)["action"]

    fleet.coordinator.die()
    next_start(fleet)
    assert slow not in fleet.members
    assert "no spare" in straggle(fleet, fleet.members[0], "link")["action"]
    next(machine for machine in fleet.members if machine is not fleet.coordinator).die()
    next_start(fleet)
    assert slow in fleet.members, "it is still a last resort"


def test_one_spare_is_promised_once():
    fleet = training(3, spares=1)
    fields = {"cause": "straggler", "kind": "device", "lost_share": 0.2, "seconds_left": 1e4}
    for rank in (0, RANKS):
        fleet.members[0].state.log("incident", fields | {"rank": rank})
    next_start(fleet)
    assert [incident["action"][:8] for incident in fleet.events("incident")] == ["replaced", "went on,"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"digest": "other"}, "corruption"),
        ({"faults": ["a product is wrong"]}, "corruption"),
        ({"flops": 50.0}, "straggler"),
        ({"digest": "", "trouble": "hung for 30 s.", "hung": True}, "hang"),
        ({"digest": "other", "flops": 1.0, "make": "older"}, None),
        ({"flops": 40.0, "on_cpu": True}, None),
    ],
)
def test_a_node_that_fails_its_scan_is_not_admitted(changes, cause):
    fleet = training(2, spares=1, scans={"n0": replace(SOUND, **changes), "n1": SOUND, "n2": SOUND})
    assert [(each["cause"], each["node"]) for each in fleet.events("incident")] == ([(cause, "n0")] if cause else [])
    assert (fleet.machines["n0"] in fleet.members) == (cause is None) and len(fleet.events("start")) == 1


def test_two_nodes_that_differ_accuse_nobody_until_a_third_breaks_the_tie():
    fleet = training(2, scans={"n0": SOUND, "n1": replace(SOUND, digest="other"), "late": SOUND})
    assert not fleet.events("incident")
    fleet.boot("late")
    next_start(fleet)
    assert [machine.name for machine in fleet.members] == ["n0", "late"]


def test_a_job_whose_only_nodes_fail_their_scan_says_so_at_once():
    fleet = Fleet(Setting((2,), scans={"n1": replace(SOUND, faults=["memory is wrong"])}))
    assert fleet.run(10, lambda: fleet.outcomes)
    assert "memory is wrong" in fleet.outcomes[0].message and not fleet.events("start")


def test_an_anomaly_is_told_once_and_explains_only_its_own_device():
    fleet = training(2)
    ill, well = fleet.members
    ill.telemetry = summarise({}, [FAN])
    well.telemetry = summarise({}, [TelemetryAnomaly("GPU 0", "power", "GPU 0 is braked.")])
    fleet.run(5)
    assert sorted(notice["explanation"] for notice in fleet.events("notice")) == ["power", "thermal"]
    incident = straggle(fleet, ill)
    assert incident["explanation"] == "thermal" and FAN.text in incident["evidence"]
    assert "explanation" not in straggle(fleet, ill, "data") and "explanation" not in straggle(fleet, well)


def test_a_double_bit_error_replaces_the_node():
    fleet = training(2, spares=1)
    (ill := fleet.members[1]).telemetry = summarise({}, [TelemetryAnomaly("GPU 1", "memory", "ECC.", severe=True)])
    next_start(fleet)
    assert ill not in fleet.members
    assert [(each["cause"], each["node"]) for each in fleet.events("incident")] == [("corruption", ill.name)]


def test_power_is_logged_once_a_minute_and_a_node_is_held_against_its_peers():
    fleet = training(3, spares=1)
    for machine in fleet.machines.values():
        heat = 85 if machine is fleet.members[0] else 60
        gpus = {f"GPU {index}": {"watts": 600 + 100 * index, "celsius": heat} for index in range(RANKS)}
        machine.telemetry = summarise(gpus | {"chip fan1": {"rpm": None}}, [])
    fleet.run(130)
    first, _, _ = fleet.events("telemetry")
    assert (first["nodes"], first["watts"], first["fan_rpm"]) == (3, 3900, None)
    assert first["device_watts"] == {"count": 6, "mean": 650, "min": 600, "max": 700}
    assert [notice["node"] for notice in fleet.events("notice")] == [fleet.members[0].name]


def test_after_a_rollback_the_steps_count_as_new_and_unsaved():
    fleet = training(1, save_every=100)
    fleet.run(30)
    ranks, machine = fleet.ranks, fleet.members[0]
    assert fleet.saved_step == 100
    ranks.step = fleet.saved_step = fleet._safe_step = 0
    machine.state.log("rollback", {"step": 0})
    for _ in range(6):  # Five without a new step between them would end the run.
        fleet.run(2)
        machine.workers.fail(0, "death")
        fleet.run(0.5)
    fleet.run(2)
    assert not fleet.outcomes
    machine.workers.fail(0, "death")
    machine.signal()
    assert fleet.run(10, lambda: fleet.outcomes)
    assert 0 < fleet.saved_step < 100


@pytest.mark.parametrize("new_coordinator", [False, True])
@pytest.mark.parametrize("same_hardware", [False, True])
def test_a_replacement_pod_inherits_an_exclusion_only_with_the_hardware(same_hardware, new_coordinator):
    fleet = training(1, 2, 3, spares=1, seed=1)
    (bad := follower(fleet)).hardware = "GPU-a"
    fleet.run(1)
    fail_device(fleet, bad)
    next_start(fleet)
    assert bad.end.excluded
    (fleet.coordinator if new_coordinator else follower(fleet)).die()
    fleet.boot(bad.name)
    (pod := fleet.machines[bad.name]).hardware = "GPU-a" if same_hardware else "GPU-b"
    fleet.run(60)
    assert (pod in fleet.members, len(fleet.members)) == ((False, 2) if same_hardware else (True, 3))

import signal
from dataclasses import replace

import pytest

from phalanx.health.flight_recorder import CollectiveCall, FlightRecord
from phalanx.runtime.coordinator.rank_assignment import assign_node_ranks, partner_node_rank
from phalanx.runtime.coordinator.restart_policy import MAX_ALIKE, MAX_WITHOUT_PROGRESS, STRIKE_SECONDS, RestartPolicy
from phalanx.runtime.coordinator.snapshot_tracker import complete_snapshots, needed_by, shards_are_missing
from phalanx.runtime.faults import Fault, find_faults
from phalanx.runtime.protocol import CoordinatorHistory, Failure, Heartbeat, SnapshotShardId


def node(name, **fields):
    return Heartbeat(name=name, incarnation="", sent=0, address=(name, 1), **fields)


def fault(kind, rank=0, name="a"):
    return [Fault("crash", kind, "", rank, name)]


def test_the_cause_is_preferred_to_the_complaints():
    def blamed(*kinds, lost=None):
        members = [node(f"n{rank}", failures=[Failure(rank, kind, kind)]) for rank, kind in enumerate(kinds)]
        return [(each.kind, each.node) for each in find_faults(members, lost or {}, 1, hung=False)]

    assert blamed("lost peer", "error", "death") == [("death", "n2")]
    assert blamed("lost peer", "error", "input") == [("input", "n2")]
    assert blamed("lost peer", "error") == [("error", "n1")]
    assert blamed("error", "lost peer", lost={"n1": "went"}) == [("lost", "n1")]
    assert blamed("lost peer", "lost peer") == [("link", None)]
    assert blamed() == []


def test_a_rank_that_gloo_aborts_is_not_blamed_for_another_ranks_mismatch():
    def member(rank, size):
        call = CollectiveCall("world", (0, 3, 1), 1, "all_reduce", f"{size} x float32", "step", True)
        return node(f"n{rank}", flight_records=[FlightRecord(rank, "training", False, "", {"world": 1}, (call,))])

    members = [replace(member(0, 8), failures=[Failure(0, "Aborted.", "death")]), member(1, 8), member(2, 9)]
    [found] = find_faults(members, {}, 1, hung=False)
    assert (found.kind, found.rank, found.node) == ("mismatch", 2, "n2")


@pytest.mark.parametrize(("kind", "tries"), [("input", 1), ("run", 1), ("error", 3), ("death", MAX_ALIKE)])
def test_a_failure_that_repeats_without_progress_ends_the_run(kind, tries):
    policy = RestartPolicy(CoordinatorHistory(), 0)
    policy.note_step(7)
    verdicts = []
    for _ in range(tries):
        policy.note_step(7)
        verdicts.append(policy.note_faults(fault(kind), 0))
    assert verdicts == [None] * (tries - 1) + [tries]


def test_scattered_failures_are_borne_longer_and_lost_nodes_or_progress_for_ever():
    policy = RestartPolicy(CoordinatorHistory(), 0)
    for step in range(1, 100):
        policy.note_step(step)
        assert policy.note_faults(fault("error"), 0) is None
    policy.note_step(100)
    assert not any(policy.note_faults(fault("lost"), 0) for _ in range(100))
    verdicts = [policy.note_faults(fault("death", rank), 0) for rank in range(MAX_WITHOUT_PROGRESS)]
    assert verdicts == [None] * (MAX_WITHOUT_PROGRESS - 1) + [MAX_WITHOUT_PROGRESS]


def test_strikes_pass_to_a_policy_with_another_clock_and_expire():
    policy = RestartPolicy(CoordinatorHistory(), 0)
    for now in (0, 10, 20):
        assert policy.suspects("ab", now) == set()
        policy.note_faults(fault("lost"), now)
    heir = RestartPolicy(policy.history(30), 5000)
    assert heir.suspects("ab", 5000 + STRIKE_SECONDS - 31) == {"a"}
    assert heir.suspects("ab", 5000 + STRIKE_SECONDS - 29) == set()


def test_where_all_nodes_fail_only_one_that_stands_out_is_suspected():
    policy = RestartPolicy(CoordinatorHistory({"a": [1] * 4, "b": [1] * 3, "c": [1] * 7}), 0)
    assert policy.suspects("abc", 0) == {"c"}


def test_survivors_keep_their_node_ranks_and_suspects_run_only_if_needed():
    nodes = [
        node("spare"),
        *(node(name, generation=4, node_rank=node_rank) for name, node_rank in zip("xyz", (3, 0, 2), strict=True)),
    ]

    def names(sizes, suspects=()):
        return [each.name for each in assign_node_ranks(sizes, nodes, suspects)]

    assert names((2, 4)) == ["y", "spare", "z", "x"]
    assert names((2, 4), {"y"}) == ["z", "x"]
    assert names((4,), {"y"}) == ["y", "spare", "z", "x"]
    assert names((5,)) == []


def test_shards_of_other_steps_or_generations_never_make_a_whole():
    nodes = [
        node(
            "a", snapshot_shards=[SnapshotShardId(1, 5, 2, 0), SnapshotShardId(1, 6, 2, 0), SnapshotShardId(2, 7, 2, 0)]
        ),
        node(
            "b", snapshot_shards=[SnapshotShardId(1, 5, 2, 1), SnapshotShardId(2, 6, 2, 1), SnapshotShardId(1, 5, 2, 0)]
        ),
    ]
    [snapshot] = whole = complete_snapshots(nodes)
    assert (snapshot.step, snapshot.holders) == (5, {0: [("a", 1), ("b", 1)], 1: [("b", 1)]})
    assert shards_are_missing(nodes, whole, saved_step=0)
    assert not shards_are_missing(nodes, whole, saved_step=6)


@pytest.mark.parametrize("nodes", [63, 64, 65])
def test_the_holders_sent_to_all_nodes_together_grow_only_with_the_ranks(nodes):
    [snapshot] = complete_snapshots(
        node(str(rank), snapshot_shards=[SnapshotShardId(1, 5, 64, rank)]) for rank in range(64)
    )
    assert (
        sum(len(needed_by(snapshot, range(node_rank, node_rank + 1), nodes).holders) for node_rank in range(nodes))
        == 64
    )


@pytest.mark.parametrize("nodes", range(2, 10))
def test_each_node_keeps_the_copies_of_exactly_one_other(nodes):
    partners = [partner_node_rank(node_rank, nodes) for node_rank in range(nodes)]
    assert sorted(partners) == list(range(nodes))
    assert all(partner != node_rank for node_rank, partner in enumerate(partners))


def test_two_broken_nodes_in_a_row_are_both_left_out_and_not_taken_for_a_bug():
    policy = RestartPolicy(CoordinatorHistory(), 0)
    for rank, node in ((0, "a"), (0, "a"), (8, "b"), (8, "b")):
        assert policy.note_faults([Fault("crash", "error", "", rank, node)], 0) is None
    assert policy.suspects("abc", 0) == {"a", "b"}
    assert policy.note_faults([Fault("crash", "error", "", 16, "c")], 0) == 5


def test_what_nccl_does_to_a_healthy_rank_never_outranks_another_nodes_cuda_error():
    def blamed(*failures):
        members = [node(f"n{rank}", failures=[Failure(rank, *each)]) for rank, each in enumerate(failures)]
        return [each.node for each in find_faults(members, {}, 1, hung=False)]

    cuda = "torch.AcceleratorError: CUDA error: uncorrectable ECC error encountered", "error"
    nccl = "torch.distributed.DistBackendError: NCCL error, ncclSystemError", "error", None, True
    abort, segfault = (("It was killed.", "death", number) for number in (signal.SIGABRT, signal.SIGSEGV))
    assert blamed(abort, cuda) == blamed(nccl, cuda) == blamed(nccl, abort) == ["n1"]
    assert blamed(abort, nccl, cuda, abort) == ["n2"]
    assert blamed(segfault, cuda) == ["n0"]


@pytest.mark.parametrize(("kind", "blamed", "tries"), [("death", "n0", 5), ("oom kill", None, 3)])
def test_a_rank_that_the_kernel_killed_for_memory_is_not_charged_to_its_node(kind, blamed, tries):
    faults = find_faults([node("n0", failures=[Failure(0, "Killed.", kind, signal.SIGKILL)])], {}, 1, hung=False)
    assert [(each.kind, each.node) for each in faults] == [(kind, blamed)]
    policy = RestartPolicy(CoordinatorHistory(), 0)
    assert [policy.note_faults(faults, 0) for _ in range(tries)] == [None] * (tries - 1) + [tries]


def test_running_out_of_memory_is_tried_again_only_after_a_long_time_without():
    policy, out_of_memory = RestartPolicy(CoordinatorHistory(), 0), [Fault("crash", "device memory", "")]
    for step in range(1, 1001):
        policy.note_step(step)
    assert policy.note_faults(out_of_memory, 0) is None
    policy.note_step(1001)
    assert policy.note_faults(out_of_memory, 0) == 1

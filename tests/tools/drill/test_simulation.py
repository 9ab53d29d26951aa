from pathlib import Path

import pytest
from support.command import events, write_tiny_run

from phalanx.errors import InputError
from phalanx.events.reader import read_events
from phalanx.tools.drill.simulation import simulate
from phalanx.tools.report.goodput import ledger_of

CLUSTER = ["train.device=auto", "cluster.nodes=16", "cluster.spares=6", "layout.dp=128", "train.global_batch=128"]
COSTS = ["step_seconds=5", "stall_seconds=2", "snapshot_seconds=0.05", "write_seconds=20", "driven_nodes=4"]


def simulated(folder, *overrides, faults=12, days=1, assume=()):
    words = [*CLUSTER, "checkpoint.every=40", *overrides]
    return simulate(write_tiny_run(folder), words, faults, 0, None, days, "h100-sxm", [*COSTS, *assume])


def test_without_faults_the_assumed_costs_are_each_booked_once(tmp_path):
    """This checks the simulator's accounting against its own inputs. It says nothing of what a real run loses."""
    result = simulated(tmp_path, faults=0, days=20)
    assert result["goodput"] == pytest.approx(5 / (5 + 5 / 200 + 0.05 + 2 / 40), abs=1e-4)
    assert result["disk_only"]["goodput"] == pytest.approx(5 / (5 + 2 / 40), abs=1e-3)


def test_restarts_from_disk_agree_with_young_and_daly(tmp_path):
    result = simulated(tmp_path, faults=40, days=5, assume=["timeout_seconds=0", "repair_hours=1"])
    lost = 2 / 202 + 40 * (600 + 20 + 202 / 2) / (5 * 86400)
    assert result["disk_only"]["goodput"] == pytest.approx(1 - lost, abs=0.005)
    assert result["goodput"] > result["disk_only"]["goodput"]


def test_the_log_is_an_ordinary_one_and_useful_time_is_the_steps_that_were_kept(tmp_path):
    result = simulated(tmp_path, assume=["repair_hours=1"])
    run_dir = Path(result["run_dir"])
    ledger = ledger_of(read_events(run_dir))
    assert ledger.goodput == pytest.approx(result["goodput"])
    assert ledger.useful == pytest.approx(5 * events(run_dir, "step")[-1]["step"], rel=1e-3)
    causes = {incident["cause"] for incident in events(run_dir, "incident")}
    assert causes >= {"crash", "hang", "node_lost", "corruption", "straggler"} and result["faults_dealt"] == 12


def test_hearing_only_some_of_the_members_changes_nothing(tmp_path):
    few, all_of_them = (simulated(tmp_path, assume=["repair_hours=1", f"driven_nodes={n}"]) for n in (4, 16))
    assert few["goodput"] == pytest.approx(all_of_them["goodput"], abs=5e-4)


def test_without_spares_a_job_ends_unless_it_may_shrink(tmp_path):
    waits, shrinks = (
        simulated(tmp_path, "cluster.spares=0", f"cluster.min_nodes={fewest}", faults=3, assume=["repair_hours=2"])
        for fewest in (16, 8)
    )
    assert "submitted again" in " ".join(waits["notes"]) and "shrunk" not in waits["lost_seconds"]
    assert shrinks["goodput"] > waits["goodput"] > 0.8 and shrinks["lost_seconds"]["shrunk"] > 0


@pytest.mark.parametrize("word", ["join_second=1", "join_seconds", "join_seconds=nan", "lasting_share=2"])
def test_a_bad_assumption_is_refused_by_name(tmp_path, word):
    with pytest.raises(InputError, match=r"--assume.*(join_seconds|lasting_share)"):
        simulated(tmp_path, assume=[word])

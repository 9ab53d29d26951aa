from benchmarks.soak import soak


def test_a_short_soak_ends_with_the_bits_of_an_undisturbed_run(tmp_path):
    report = soak(tmp_path, faults=10, seed=2)
    assert len(report["faults"]) >= 3 and report["incidents"].total() >= 10
    assert (report["same_bits"], report["leaked_processes"], report["exit_statuses"]) == (True, [], [75] * 3)

from phalanx.health.flight_recorder import LEAST_SECONDS, SAFETY, UNLEARNT_SECONDS, WARMING_SECONDS, HangTimeout


def taught(*seconds, rounds=1, fixed=None):
    hang_timeout = HangTimeout(fixed)
    for each in seconds:
        hang_timeout.learn(each, rounds)
    return hang_timeout


def test_the_first_step_teaches_nothing():
    assert taught().limit(1) == UNLEARNT_SECONDS + WARMING_SECONDS
    assert taught(500).limit(1) == UNLEARNT_SECONDS
    assert taught(500, 0.1).limit(1) == LEAST_SECONDS


def test_the_limit_follows_the_slowest_recent_step_and_the_batch():
    hang_timeout = taught(500, 20, 40, 20, rounds=2)
    assert (hang_timeout.limit(2), hang_timeout.limit(8)) == (SAFETY * 40, SAFETY * 160)
    assert taught(500, 90, *[10] * 1000).limit(1) == SAFETY * 10


def test_the_lesson_outlives_a_restart():
    assert HangTimeout(None, taught(500, 20).longest_round).limit(1) == SAFETY * 20 + WARMING_SECONDS


def test_a_fixed_limit_holds_after_the_first_step():
    assert taught(fixed=3).limit(1) == 3 + WARMING_SECONDS
    assert taught(1, 100, fixed=3).limit(4) == 3

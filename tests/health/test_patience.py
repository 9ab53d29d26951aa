from phalanx.health.patience import LEAST_SECONDS, SAFETY, UNLEARNT_SECONDS, WARMING_SECONDS, Patience


def taught(*seconds, rounds=1, fixed=None):
    patience = Patience(fixed)
    for each in seconds:
        patience.learn(each, rounds)
    return patience


def test_the_first_step_teaches_nothing():
    assert taught().limit(1) == UNLEARNT_SECONDS + WARMING_SECONDS
    assert taught(500).limit(1) == UNLEARNT_SECONDS
    assert taught(500, 0.1).limit(1) == LEAST_SECONDS


def test_the_limit_follows_the_slowest_recent_step_and_the_batch():
    patience = taught(500, 20, 40, 20, rounds=2)
    assert (patience.limit(2), patience.limit(8)) == (SAFETY * 40, SAFETY * 160)
    assert taught(500, 90, *[10] * 1000).limit(1) == SAFETY * 10


def test_the_lesson_outlives_a_restart():
    assert Patience(None, taught(500, 20).longest_round).limit(1) == SAFETY * 20 + WARMING_SECONDS


def test_a_fixed_limit_holds_after_the_first_step():
    assert taught(fixed=3).limit(1) == 3 + WARMING_SECONDS
    assert taught(1, 100, fixed=3).limit(4) == 3

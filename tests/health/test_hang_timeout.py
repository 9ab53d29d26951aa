from phalanx.health.timeouts import DEFAULT_SECONDS, FIRST_STEP_SECONDS, MIN_HANG_SECONDS, SAFETY_FACTOR, HangTimeout


def taught(*seconds, micro_batches=1, fixed=None):
    hang_timeout = HangTimeout(fixed)
    for each in seconds:
        hang_timeout.learn(each, micro_batches)
    return hang_timeout


def test_the_first_step_teaches_nothing():
    assert taught().limit(1) == DEFAULT_SECONDS + FIRST_STEP_SECONDS
    assert taught(500).limit(1) == DEFAULT_SECONDS
    assert taught(500, 0.1).limit(1) == MIN_HANG_SECONDS


def test_the_limit_follows_the_slowest_recent_step_and_the_batch():
    hang_timeout = taught(500, 20, 40, 20, micro_batches=2)
    assert (hang_timeout.limit(2), hang_timeout.limit(8)) == (SAFETY_FACTOR * 40, SAFETY_FACTOR * 160)
    assert taught(500, 90, *[10] * 1000).limit(1) == SAFETY_FACTOR * 10


def test_the_learnt_timeout_outlives_a_restart():
    assert HangTimeout(None, taught(500, 20).micro_batch_seconds).limit(1) == SAFETY_FACTOR * 20 + FIRST_STEP_SECONDS


def test_a_fixed_limit_holds_after_the_first_step():
    assert taught(fixed=3).limit(1) == 3 + FIRST_STEP_SECONDS
    assert taught(1, 100, fixed=3).limit(4) == 3

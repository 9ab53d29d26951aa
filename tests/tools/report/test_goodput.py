import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx.tools.report.goodput import ledger_of


def script(*entries):
    """Each entry is the seconds since the one before, an event, and its fields."""
    now = 1000.0
    for seconds, event, fields in entries:
        now += seconds
        yield {"time": now, "event": event, **fields}


def steps(first, last, **fields):
    return [(1, "step", {"step": step, "seconds": 1, **fields}) for step in range(first, last + 1)]


def test_the_worked_example_of_eighty_seconds():
    ledger = ledger_of(
        script(
            (0, "launch", {}),
            (10, "start", {"step": 0}),
            *steps(1, 20),
            (2, "checkpoint", {"step": 20, "stall_seconds": 2}),
            *steps(21, 30),
            (5, "incident", {"cause": "crash", "since_noticed": 4}),
            (3, "start", {"step": 20, "loading_seconds": 3}),
            *steps(21, 50),
            (0, "done", {"step": 50}),
        )
    )
    assert (ledger.elapsed, ledger.useful, ledger.goodput) == (80, 50, 0.625)
    assert ledger.lost == {"startup": 10, "detection": 1, "regrouping": 4, "loading": 3, "redone": 10, "checkpoints": 2}
    assert [(each.cause, each.step, each.steps_redone) for each in ledger.restarts] == [("crash", 20, 10)]


def test_a_rollback_reclassifies_its_steps_and_a_shrunk_job_counts_for_its_share():
    ledger = ledger_of(
        script(
            (0, "start", {"step": 0, "workers": [{}] * 4, "loading_seconds": 0}),
            (7, "step", {"step": 1, "seconds": 7}),
            *steps(2, 10),
            *steps(11, 12, skipped=True),
            (2, "rollback", {"step": 4}),
            (1, "incident", {"cause": "node_lost"}),
            (0, "start", {"step": 4, "workers": [{}] * 3, "loading_seconds": 0}),
            *steps(5, 8),
        )
    )
    assert ledger.useful == 4 + 3
    assert ledger.lost == {"compiling": 6, "detection": 1, "loading": 2, "rolled_back": 6, "skipped": 2, "shrunk": 1}


def test_ramps_and_traces_have_causes_of_their_own():
    ledger = ledger_of(
        script(
            (0, "start", {"step": 0}),
            (30, "ramp", {"direction": "up", "seconds": 30}),
            *steps(1, 5),
            (4, "profile", {"seconds": 4}),
            *steps(6, 10),
            (7, "checkpoint", {"step": 10, "stall_seconds": 1}),
            (23, "ramp", {"direction": "down", "seconds": 30}),
            (2, "sample", {}),
            (0, "done", {"step": 10}),
        )
    )
    assert ledger.lost == {"ramps": 53, "profiling": 4, "checkpoints": 7, "evaluation": 2}


@pytest.mark.parametrize("stall", [{}, {"stall_seconds": 0}])
@pytest.mark.parametrize("cause", ["detection", "other"])
def test_a_hang_that_a_stop_ends_is_not_charged_to_the_last_save(cause, stall):
    noticed = (15, "incident", {"cause": "hang", "since_noticed": 0})
    waited = [noticed, (2, "checkpoint", {"seconds": 2, **stall})]
    if cause == "other":  # The stop came before any verdict.
        waited = [(17, "checkpoint", {"seconds": 2, **stall})]
    ledger = ledger_of(script((0, "start", {"step": 0}), *steps(1, 10), *waited, (0, "stopped", {"step": 10})))
    assert ledger.lost == {cause: 15, "checkpoints": 2}


def bare(first, last, rate=8):
    """Steps of a second, with only the fields that every log has."""
    return [(1, "step", {"step": step, "tokens": 8 * step, "tokens_per_s": rate}) for step in range(first, last + 1)]


def incident(seconds, cause):
    return seconds, "incident", {"cause": cause}


def start(seconds, step, ranks=2):
    return seconds, "start", {"step": step, "workers": [{}] * ranks}


SAVE = (2, "checkpoint", {"step": 10})
AFTER_TEN_BARE_STEPS = {
    "a rollback": (
        [incident(1, "spike"), start(3, 4), *bare(5, 20)],
        {"detection": 1, "regrouping": 3, "rolled_back": 6},
    ),
    "with no start": ([incident(1, "spike"), *bare(5, 20)], {"detection": 1, "rolled_back": 6}),
    "a queue": ([SAVE, incident(0, "preempted"), start(900, 10), *bare(11, 20)], {"checkpoints": 2, "stopped": 900}),
    "a hang": ([SAVE, incident(60, "hang"), start(0, 10), *bare(11, 20)], {"checkpoints": 2, "detection": 60}),
    "fewer nodes": ([incident(0, "node_lost"), start(0, 10, ranks=1), *bare(11, 20)], {"shrunk": 5}),
    "a gap": ([SAVE, *bare(11, 15), (50, "unheard of", {}), *bare(16, 20)], {"checkpoints": 2, "other": 50}),
    "a straggler": ([incident(0, "straggler"), *bare(11, 20)], {}),
}


@pytest.mark.parametrize("case", AFTER_TEN_BARE_STEPS)
def test_the_causes_in_a_bare_log(case):
    entries, lost = AFTER_TEN_BARE_STEPS[case]
    assert ledger_of(script(start(0, 0), *bare(1, 10), *entries)).lost == lost


@pytest.mark.parametrize("rate", [1, 8000, 0, None])
def test_the_clock_outranks_a_rate_that_disagrees_with_it(rate):
    ledger = ledger_of(script(start(0, 0), *bare(1, 10, rate), SAVE, *bare(11, 20, rate)))
    assert ledger.lost == pytest.approx({"checkpoints": 2})


def paced(*spells):
    """Each spell is a count of steps, the seconds of each, and the tokens in each."""
    step = tokens = 0
    for count, seconds, batch in spells:
        for _ in range(count):
            step, tokens = step + 1, tokens + batch
            yield seconds, "step", {"step": step, "seconds": seconds, "tokens": tokens}


@pytest.mark.parametrize(
    ("spells", "accusation", "delay"),
    [
        ([(20, 1, 8), (30, 1.5, 8), (20, 1, 8)], {"step": 30, "lost_share": 0.3}, 15),
        ([(10, 1, 8), (60, 1.5, 8)], {}, 30),
        ([(40, 1.5, 8), (20, 1, 8)], {"step": 30, "lost_share": 0.4}, 19.5),
        ([(41, 2, 8)], {"step": 30, "lost_share": 0.25}, 20),
        ([(20, 1, 8), (1, 16, 8), (20, 1, 8)], None, 15),
        ([(40, 1, 8), (10, 4, 32)], None, 0),
        ([(20, 1, 8), (5, 1.3, 8), (20, 1, 8)], None, 0),
    ],
    ids=["a spell", "no figures", "from the start", "throughout", "a stall", "a larger batch", "noise"],
)
@pytest.mark.parametrize("restarts", [False, True])
def test_a_stragglers_delay_is_lost_time(spells, accusation, delay, restarts):
    entries = list(paced(*spells))
    last, elapsed = len(entries), sum(entry[0] for entry in entries)
    if accusation is not None:
        entries.insert(30, (0, "incident", {"cause": "straggler", **accusation}))
    ledger = ledger_of(script(start(0, 0), *entries, *([start(0, last)] if restarts else [])))
    assert ledger.lost == pytest.approx({"stragglers": delay} if delay else {})
    assert ledger.useful == pytest.approx(elapsed - delay)


EVENTS = ["launch", "start", "step", "step", "eval", "checkpoint", "incident", "rollback", "stopped", "ramp", "notice"]
KEYS = ["step", "seconds", "tokens", "tokens_per_s", "audit_seconds", "stall_seconds", "loading_seconds", "skipped"]
VALUES = st.one_of(st.integers(-1, 9), st.floats(0, 9), st.none(), st.text(max_size=1))
FIELDS = st.dictionaries(st.sampled_from([*KEYS, "since_noticed", "lost_share"]), VALUES)
FIELDS = st.builds(dict, FIELDS, cause=st.sampled_from(["hang", "spike", "preempted", "straggler"]))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.tuples(st.floats(-1, 9) | st.sampled_from([-100, 100]), st.sampled_from(EVENTS), FIELDS), max_size=20)
)
def test_any_log_adds_up(entries):
    ledger = ledger_of(script(*entries))
    assert ledger.useful + sum(ledger.lost.values()) == pytest.approx(ledger.elapsed, abs=1e-6)
    assert 0 <= ledger.goodput <= 1 + 1e-9

import json
import math
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx.data.order import Blend, shuffled
from phalanx.errors import InputError

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@pytest.fixture(autouse=True)
def sources(tmp_path):
    """Each has 100 samples, and a token says which file it is from and where."""
    for number, name in enumerate("abc"):
        np.save(tmp_path / f"{name}.npy", np.arange(401) + 1000 * number)


def blend(**weights):
    return [{"path": f"{name}.npy", "weight": weight} for name, weight in weights.items()]


def take(stream, count, saved=None):
    """The first token of each of `count` samples, and the position after them as a checkpoint would hold it."""
    position = stream.start(saved)
    firsts = stream.read(position, range(count)).tokens[:, 0].tolist()
    return firsts, json.loads(json.dumps(stream.advance(position, count).to_json()))


@quick
@given(st.integers(1, 300), st.text("abc"))
def test_shuffling_is_a_permutation(count, key):
    assert sorted(shuffled(index, count, key) for index in range(count)) == list(range(count))


def test_shuffling_favours_no_position():
    places = Counter((index, shuffled(index, 10, str(key))) for key in range(1000) for index in range(10))
    chi_squared = sum((places[index, place] - 100) ** 2 / 100 for index in range(10) for place in range(10))
    assert chi_squared < 140  # 81 degrees of freedom


@quick
@given(st.lists(st.integers(0, 30), min_size=1, max_size=9).filter(any))
def test_a_blend_keeps_close_to_its_weights_at_every_draw(weights):
    injector, counts = Blend(weights), [0] * len(weights)
    for number in range(sum(weights)):
        assert injector.counts(number) == counts
        shares = np.array(weights) * number / sum(weights)
        assert np.abs(counts - shares).max() <= math.ceil(math.log2(len(weights))) / 2 + 1e-9
        source, before = injector.draw(number)
        assert before == counts[source]
        counts[source] += 1
    assert counts == weights


def test_each_epoch_visits_every_sample_once_in_a_new_order(corpus):
    stream = corpus("a.npy").train
    tokens = stream.read(stream.start(None), range(200)).tokens
    assert tokens.dtype == np.int64
    assert np.array_equal(tokens, tokens[:, :1] + np.arange(5))
    first, second = tokens[:100, 0].tolist(), tokens[100:, 0].tolist()
    assert sorted(first) == sorted(second) == list(range(0, 400, 4))
    assert sorted(first) != first != second
    assert take(corpus("a.npy", seed=1).train, 100)[0] != first
    assert [token - 1000 for token in take(corpus("b.npy").train, 100)[0]] == first
    assert stream.read(stream.start(None), []).tokens.shape == (0, 5)


def test_a_stored_position_goes_on_as_it_did_when_it_was_written(corpus):
    cursor = {"path": "/gone/a.npy", "relative_path": "../../a.npy", "fingerprint": "", "tokens": 401}
    cursor |= {"weight": 1, "shuffle": 0, "taken": 90}
    saved = {"version": 1, "seq_len": 4, "cursors": [cursor], "blended": 1, "drawn": 7}
    assert take(corpus("a.npy").train, 6, saved)[0] == [260, 152, 132, 332, 196, 88]
    with pytest.raises(InputError, match="version 2"):
        corpus("a.npy").train.start(saved | {"version": 2})


def test_saving_on_four_ranks_and_resuming_on_two_loses_and_repeats_nothing(corpus):
    def steps(ranks, saved):
        stream, seen = corpus(blend(a=0.7, b=0.3)).train, []
        position = stream.start(saved)
        for _ in range(3):
            for rows in np.split(np.arange(8), ranks):
                seen += stream.read(position, rows).tokens[:, 0].tolist()
            position = stream.advance(position, 8)
        return seen, position.to_json()

    before, saved = steps(4, None)
    assert before + steps(2, saved)[0] == take(corpus(blend(a=0.7, b=0.3)).train, 48)[0]


def test_each_source_goes_on_where_it_was_through_changes_of_blend(corpus):
    unchanged, _ = take(corpus(blend(a=1, b=1)).train, 400)
    seen, saved = [], None
    for weights in [{"a": 3, "b": 1}, {"a": 1, "b": 4}, {"b": 1, "c": 1}, {"c": 2, "b": 0, "a": 3}, {"b": 1, "a": 1}]:
        firsts, saved = take(corpus(blend(**weights)).train, 20, saved)
        shares = {name: 20 * weight // sum(weights.values()) for name, weight in weights.items() if weight}
        assert Counter("abc"[token // 1000] for token in firsts) == shares
        seen += firsts
    assert len(set(seen)) == len(seen)
    for source in (0, 1):
        ours = [token for token in seen if token // 1000 == source]
        assert ours == [token for token in unchanged if token // 1000 == source][: len(ours)]


def test_sources_without_weights_are_drawn_by_size(corpus, tmp_path):
    np.save(tmp_path / "b.npy", np.arange(1000, 1029))
    assert sorted(take(corpus(["a.npy", "b.npy"]).train, 107)[0]) == [*range(0, 400, 4), *range(1000, 1028, 4)]


def test_a_new_sample_length_keeps_the_share_of_the_epoch(corpus):
    _, saved = take(corpus("a.npy").train, 40)
    longer = corpus("a.npy", seq_len=8).train
    assert take(longer, 10, saved)[0] == take(longer, 30)[0][20:]


def test_moved_and_renamed_data_resumes_and_resized_data_is_refused(corpus, tmp_path):
    expected, _ = take(corpus("a.npy").train, 20)
    _, saved = take(corpus("a.npy").train, 10)
    moved = tmp_path / "moved"
    moved.mkdir()
    shutil.move(tmp_path / "a.npy", moved / "renamed.npy")
    assert take(corpus("renamed.npy", folder=moved).train, 10, saved)[0] == expected[10:]
    np.save(moved / "a.npy", np.arange(500))
    with pytest.raises(InputError, match=r"a\.npy had 401 training tokens .* now has 500"):
        corpus("a.npy", folder=moved).train.start(saved)


def test_a_fraction_holds_back_the_end_of_each_source(corpus):
    opened = corpus(blend(a=3, b=1), validation=0.1)
    held = opened.validation.read(range(len(opened.validation))).tokens
    assert held[:, 0].tolist() == [*range(360, 400, 4), *range(1360, 1400, 4)]
    trained = opened.train.read(opened.train.start(None), range(400)).tokens
    assert set(trained.flat) == {*range(357), *range(1000, 1357)}


def test_weighted_validation_ends_where_a_source_runs_out(corpus):
    held = corpus("c.npy", validation=blend(a=4, b=1)).validation
    assert held.read(range(len(held))).tokens[:, 0].tolist() == [*range(0, 400, 4), *range(1000, 1100, 4)]
    with pytest.raises(IndexError):
        held.read([125])

"""Which nodes a coordinator refuses for their inputs."""

import pytest

from phalanx.runtime.coordinator.coordinator import Coordinator
from phalanx.runtime.coordinator.rendezvous_timer import ElasticConfig
from phalanx.runtime.protocol import LOST_SECONDS, Heartbeat, Inputs


def inputs(changes=None):
    return Inputs({"model.source": "m", "data.tokenizer": "t", "data.train": "d"} | (changes or {}))


def refused(by_name, trained=()):
    """The nodes come one by one to a job of two nodes and a spare, whose coordinator is the first."""
    coordinator, statuses = Coordinator(ElasticConfig((2,), 1, 1, 600), next(iter(by_name)), 1, now=0), []
    for name, own in by_name.items():
        statuses.append({"name": name, "address": (name, 1), "inputs": own, "generation": int(name in trained)})
        now = LOST_SECONDS + len(statuses)
        for fields in statuses:
            coordinator.receive(
                Heartbeat(incarnation="", sent=now, fenced_generation=1, warm=not fields["inputs"].refusal, **fields),
                now,
            )
        coordinator.tick(now)
    return {name for name in by_name if (end := coordinator.reply(name).end) and end.status == "refused"}


@pytest.mark.parametrize("odd", "abc")
def test_the_node_with_other_data_is_refused_even_if_it_is_the_coordinator(odd):
    assert refused({name: inputs({"data.train": "other"} if name == odd else {}) for name in "abc"}) == {odd}


def test_nodes_that_have_trained_outrank_any_number_of_newcomers():
    new = inputs({"data.train": "other"})
    assert refused({"a": new, "b": inputs(), "c": new}, trained="b") == {"a", "c"}


def test_a_spare_without_the_data_leaves_and_too_many_such_nodes_end_the_job():
    lacking = Inputs(refusal="No data.")
    assert refused({"a": inputs(), "b": lacking, "c": inputs()}) == {"b"}
    assert refused({"a": inputs(), "b": lacking, "c": lacking}) == {"a", "b", "c"}


def test_the_coordinators_tokenizer_is_not_outvoted():
    other = inputs({"data.tokenizer": "other"})
    assert refused({"a": inputs(), "b": other, "c": other}) == {"a", "b", "c"}

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx.checkpoint.reshard import Resharder
from phalanx.distributed.shards import TensorShard

WHOLE = torch.arange(5 * 4 * 3.0).view(5, 4, 3)


def spans(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(lambda ends: slice(*sorted(ends)))


BOXES = st.tuples(*map(spans, WHOLE.shape))


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(BOXES, st.lists(BOXES, max_size=6))
def test_each_value_comes_from_the_first_stored_box_that_holds_it(wanted, stored_boxes):
    shard = TensorShard("a", WHOLE.shape, tuple(each.start for each in wanted), torch.full_like(WHOLE[wanted], -1))
    resharder, expected = Resharder([shard]), torch.full_like(WHOLE, -1)
    for number, box in enumerate(stored_boxes):
        values = WHOLE[box] + 100 * number
        ranges = tuple(range(each.start, each.stop) for each in box)
        resharder.copy_from("a", ranges, lambda first, last, values=values: values[first:last].split(2))
        expected[box] = torch.where(expected[box] < 0, values, expected[box])
    assert torch.equal(shard.data, expected[wanted])
    assert bool(resharder.unfilled()) == bool((expected[wanted] < 0).any())

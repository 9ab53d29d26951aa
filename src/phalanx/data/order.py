"""Shuffles and blends samples, in integer arithmetic only, so the order is the same on every machine and release."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

from xxhash import xxh64_intdigest

_FEISTEL_ROUNDS = 8


def shuffled(index: int, count: int, key: str) -> int:
    """Computes entry `index` of the permutation of range(count) that `key` names.

    A Feistel network permutes a power of four; applying it until the value is in range permutes any count.
    """
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    seed = xxh64_intdigest(key.encode())
    while True:
        left, right = index >> half, index & mask
        for turn in range(_FEISTEL_ROUNDS):
            noise = xxh64_intdigest((right << 8 | turn).to_bytes(8, "little"), seed)
            left, right = right, (left + noise) & mask
        index = left << half | right
        if index < count:
            return index


def whole_weights(weights: Sequence[float]) -> list[int]:
    """Returns the smallest integers in the ratio of `weights`, read as the decimals that were typed."""
    exact = [Fraction(str(weight)) for weight in weights]
    scale = math.lcm(*(weight.denominator for weight in exact))
    whole = [int(weight * scale) for weight in exact]
    divisor = math.gcd(*whole)
    return [weight // divisor for weight in whole]


class Blend:
    """Assigns draws to sources in proportion to their weights, with no table.

    The sources are halved again and again, and the first half of each split gets its rounded share of the draws. So
    after any number of draws, each source is within log2(sources) / 2 samples, rounded up, of its exact share.
    """

    def __init__(self, weights: Sequence[int]) -> None:
        self._sums = [0, *accumulate(weights)]

    def draw(self, number: int) -> tuple[int, int]:
        """Returns the source that draw `number` goes to, and how many draws went to it before."""
        low, high = 0, len(self._sums) - 1
        while high - low > 1:
            middle = (low + high) // 2
            before = self._first_half(number, low, high)
            if self._first_half(number + 1, low, high) > before:
                number, high = before, middle
            else:
                number, low = number - before, middle
        return low, number

    def counts(self, draws: int) -> list[int]:
        """Counts how many of the first `draws` draws each source gets."""
        return self._counts(draws, 0, len(self._sums) - 1)

    def _counts(self, draws: int, low: int, high: int) -> list[int]:
        if high - low == 1 or draws == 0:
            return [draws] * (high - low)
        middle, first = (low + high) // 2, self._first_half(draws, low, high)
        return self._counts(first, low, middle) + self._counts(draws - first, middle, high)

    def _first_half(self, draws: int, low: int, high: int) -> int:
        part = self._sums[(low + high) // 2] - self._sums[low]
        whole = self._sums[high] - self._sums[low]
        return (2 * draws * part + whole) // (2 * whole)

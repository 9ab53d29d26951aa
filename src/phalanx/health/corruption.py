"""Who computed wrongly, from the checksums of passes that should have been alike."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

WILDER = 2.0
"""Sound devices of different makes differ in their last bits, and never by this factor."""


class ChecksumSite(NamedTuple):
    what: str
    layer: int | None = None
    received: bool = False
    """It came from another rank, so a difference here is no fault of this one."""
    backward: bool = False
    detail: bool = False
    """Only a thorough pass notes it."""
    summed: Literal["in a layer", "after the pass"] | None = None
    """It is a sum over ranks, whose last bits depend on the order in which the library added its terms."""

    @property
    def is_local_result(self) -> bool:
        """It is a layer's or a weight's own result, and no exchange between ranks."""
        return not (self.detail or self.summed)


class Checksum(NamedTuple):
    site: ChecksumSite
    bits: int
    size: float


class Difference(NamedTuple):
    """Where a rank's two passes first part. Ranks of one pipeline position count their marks alike."""

    index: int  # type: ignore[assignment]
    site: ChecksumSite


class Blame(NamedTuple):
    ranks: list[int]
    """Several where the checksums cannot tell them apart."""
    site: ChecksumSite
    rounding: bool = False
    """The site is a sum, and the passes' results are so close that another order of its terms explains them."""


def first_difference(one: Sequence[Checksum], other: Sequence[Checksum]) -> Difference | None:
    if not (any(mark.site.detail for mark in one) and any(mark.site.detail for mark in other)):
        one, other = ([mark for mark in marks if not mark.site.detail] for marks in (one, other))
    layer = None
    for index, (left, right) in enumerate(zip_longest(one, other)):
        site = (left or right).site
        if not (left and right and left[:2] == right[:2]):
            return Difference(
                index, site if site.layer is not None or site.is_local_result else site._replace(layer=layer)
            )
        if site.is_local_result:  # An exchange belongs to the layer that the pass has entered since.
            layer = 0 if site.layer is None else site.layer + (not (site.backward or site.received))
    return None


def blame(differences: Sequence[Difference | None], stage_ranks: int) -> Blame | None:
    """The rank with the earliest difference whose inputs still matched. `differences` is by rank.

    A pipeline position whose earliest difference was received is a victim. If all are, it happened on the way.
    """
    earliest = []
    for first in range(0, len(differences), stage_ranks):
        found = {rank: each for rank in range(first, first + stage_ranks) if (each := differences[rank])}
        index = min((each.index for each in found.values()), default=0)
        earliest += [(rank, each.site) for rank, each in found.items() if each.index == index]
    if not earliest:
        return None
    site = min((site for _, site in earliest), key=_precedence)
    return Blame([rank for rank, each in earliest if _precedence(each) == _precedence(site)], site)


def _precedence(site: ChecksumSite) -> int:
    """A difference can be the result of one with a lower number.

    Routing is summed over all ranks, so a difference in a forward pass can reach any other rank's backward pass.
    """
    if site.summed:
        return 1 if site.summed == "in a layer" else 5
    if site.received:
        return 4 if site.backward else 3
    return 2 if site.backward else 0


def far_apart(one: float, other: float) -> bool:
    """Whether two norms differ by more than any rounding explains."""
    smaller, larger = sorted(size if math.isfinite(size) else math.inf for size in (one, other))
    return larger > WILDER * smaller > 0


def first_norm_mismatch(own: Sequence[Checksum], sizes_elsewhere: Sequence[float]) -> tuple[Difference, bool] | None:
    """Where another device first got results of another size from the same work, and whether ours were the larger."""
    for index, (mark, other) in enumerate(zip(own, sizes_elsewhere, strict=True)):
        if far_apart(mark.size, other):
            return Difference(index, mark.site), mark.size > other or not math.isfinite(mark.size)
    return None


def mismatched_replicas(digests: Sequence[Mapping[str, int]]) -> tuple[list[int], bool]:
    """Given each rank's digests by what they cover: the ranks whose copies differ, and whether they were outvoted."""
    holders: dict[str, dict[int, int]] = defaultdict(dict)
    for rank, own in enumerate(digests):
        for key, digest in own.items():
            holders[key][rank] = digest
    for copies in holders.values():
        common, count = Counter(copies.values()).most_common(1)[0]
        if count < len(copies):
            outvoted = 2 * count > len(copies)
            return [rank for rank, digest in copies.items() if digest != common or not outvoted], outvoted
    return [], False

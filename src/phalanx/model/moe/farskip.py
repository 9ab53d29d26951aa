"""FarSkip's wiring (arXiv 2511.11505): the same weights, with two inputs that each see one term a little late.

Attention reads the residual without the last layer's routed experts, so it can begin while their results travel. The
experts read it without this layer's attention, so their tokens travel while that is computed.
"""

from collections.abc import Iterator

from torch import Tensor, nn

from phalanx.model.attention import Visibility
from phalanx.model.block import Block
from phalanx.model.moe.experts import PendingOutput
from phalanx.model.moe.router import Routing


class FarSkipBlock(Block):
    def forward(  # type: ignore[override]
        self,
        partial: Tensor,
        cos: Tensor,
        sin: Tensor,
        visible: Visibility,
        counted: Tensor,
        pending: PendingOutput | None,
    ) -> tuple[Tensor, Routing | None, PendingOutput | None]:
        """The whole residual is `partial` plus what is `pending`, both coming in and going out."""
        projected = self._project(partial)
        whole = partial + pending.settle() if pending else partial
        if self.experts is None:
            return whole + self._attend(projected, cos, sin, visible) + self._mlp(whole), None, None
        normed, chosen, weights, routing = self._route(whole, counted)
        sent = self.experts.send(normed, chosen, weights)
        partial = whole + self._attend(projected, cos, sin, visible)
        pending = self.experts.answer(sent)
        return partial + self._mlp(whole) if self.has_mlp else partial, routing, pending

    def regions(self) -> Iterator[tuple[nn.Module, str]]:
        """A region must not end with traffic under way, so these lie between its starts and its waits."""
        yield from ((self, name) for name in ("_project", "_attend", "_route", "_mlp"))
        if self.experts is not None:
            yield self.experts, "forward"

"""AdamW on plain local tensors, with clipping and the skipping of a bad step decided on the device."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from phalanx.distributed import torch_private
from phalanx.distributed.side_stream import SideStreamCopy
from phalanx.spec.config.run import OptimizerSettings

Row = tuple[Tensor, Tensor, Tensor, Tensor]
"""A weight, its gradient and its two moments."""


class AdamW:
    """Matrices decay; norms and biases do not."""

    def __init__(self, weights: Sequence[Tensor], settings: OptimizerSettings, on_host: bool, exact: bool) -> None:
        self.settings = settings
        device = weights[0].device
        pinned = on_host and device.type != "cpu"

        def moment(weight: Tensor) -> Tensor:
            return torch.zeros(weight.shape, dtype=weight.dtype, device="cpu" if on_host else device, pin_memory=pinned)

        self.exp_avg = [moment(weight) for weight in weights]
        self.exp_avg_sq = [moment(weight) for weight in weights]
        self.updates = torch.zeros(1, dtype=torch.float64, device=device)
        """How many gradients the moments have taken in since they were zero."""
        # The CPU's fused kernel rounds the ragged end of a tensor differently, and no fused kernel clips in fp64.
        self.fused = weights[0].dtype == torch.float32 and not (exact and device.type == "cpu")

    def step(self, weights: Sequence[Tensor], grads: Sequence[Tensor], norm: Tensor, lr: float) -> None:
        """Changes nothing if `norm`, the norm of the whole model's gradient, is not finite. Uses up the gradients."""
        norm = norm.to(self.updates.device)
        finite = norm.isfinite()
        if not self.fused and not finite:
            return
        self.updates += finite
        shrink = self.shrink(norm)
        rows = [row for row in zip(weights, grads, self.exp_avg, self.exp_avg_sq, strict=True) if row[0].numel()]
        if self.fused and all(each.device == norm.device for row in rows for each in row):
            for group in ([row for row in rows if row[0].ndim > 1], [row for row in rows if row[0].ndim <= 1]):
                if group:
                    self._fused(group, lr, shrink, finite)
        elif self.fused:
            for row in beside_weights(rows):
                self._fused([row], lr, shrink, finite)
        else:
            divisor, updates = float(shrink), float(self.updates)
            for row in beside_weights(rows):
                self._plain(row, lr, divisor, updates)

    def shrink(self, norm: Tensor) -> Tensor:
        """What global clipping divides the gradient by."""
        if self.settings.clip != "global":
            return torch.ones_like(norm)
        return ((norm + 1e-6) / self.settings.max_grad_norm).clamp(min=1)

    def reset(self) -> None:
        for values in (*self.exp_avg, *self.exp_avg_sq, self.updates):
            values.zero_()

    def _decay(self, weight: Tensor) -> float:
        return self.settings.weight_decay if weight.ndim > 1 else 0.0

    def _fused(self, rows: Sequence[Row], lr: float, shrink: Tensor, ok: Tensor) -> None:
        """The rows must all decay alike."""
        weights, grads, exp_avg, exp_avg_sq = map(list, zip(*rows, strict=True))
        beta1, beta2 = self.settings.betas
        torch_private.fused_adamw_(
            weights,
            grads,
            exp_avg,
            exp_avg_sq,
            [],
            [self.updates[0].float()] * len(rows),
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=self._decay(weights[0]),
            eps=self.settings.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=shrink.float(),
            found_inf=(~ok).float(),
        )

    def _plain(self, row: Row, lr: float, shrink: float, updates: float) -> None:
        (beta1, beta2), decay = self.settings.betas, self._decay(row[0])
        for values, slope, first, second in runs_of(*row):
            first.lerp_(slope.div_(shrink), 1 - beta1)
            second.lerp_(slope.square_(), 1 - beta2)
            spread = torch.div(second, 1 - beta2**updates, out=slope).sqrt_().add_(self.settings.eps)
            values.mul_(1 - lr * decay).addcdiv_(first, spread, value=-lr / (1 - beta1**updates))


def beside_weights(rows: Iterable[Row]) -> Iterator[Row]:
    """Yields each row on its weight's device, so that offloaded state visits the device one tensor at a time.

    A row's moments return on a side stream while the next row's arrive. The host waits once, for the last.
    """
    returning = None
    for weight, *kept in rows:
        grad, exp_avg, exp_avg_sq = (each.to(weight.device, non_blocking=True) for each in kept)
        yield weight, grad, exp_avg, exp_avg_sq
        if kept[1].device != weight.device:
            if returning:
                returning.wait()
            returning = SideStreamCopy([(kept[1], exp_avg), (kept[2], exp_avg_sq)], weight.device, "offload")
    if returning:
        returning.synchronize()


def runs_of(*alike: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching runs of elements, which stay in the cache from one operation to the next."""
    return zip(*(each.view(-1).split(2**16 if each.is_cpu else 2**26) for each in alike), strict=True)

"""Implements `phalanx.AdaGC` and `phalanx.SPAM`: the engine's arithmetic, for plain and DTensor parameters in anyone's
loop.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from pydantic import ValidationError
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import ParamsT

from phalanx.errors import InputError
from phalanx.spec.config.messages import explain
from phalanx.spec.config.run import AdaGCSettings, OptimizerSettings, SpamSettings
from phalanx.spec.config.values import Settings
from phalanx.train.optim import spam
from phalanx.train.optim.adagc import ClipThresholds

Checked = TypeVar("Checked", bound=Settings)
_ADAGC, _SPAM = AdaGCSettings(), SpamSettings()


class AdaGC:
    """Adaptive clipping of each parameter's gradient. Call `step` where the loop would call `clip_grad_norm_`.

    Args:
        max_grad_norm: the limit of the global clipping during the warm-up.
        ratio: how far a tensor's norm may exceed its running mean.
        beta: the decay of that mean.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        max_grad_norm: float = 1.0,
        *,
        ratio: float = _ADAGC.ratio,
        beta: float = _ADAGC.beta,
        warmup_steps: int = _ADAGC.warmup_steps,
    ) -> None:
        self.parameters = [parameters] if isinstance(parameters, Tensor) else list(dict.fromkeys(parameters))
        if not self.parameters or not all(isinstance(each, Tensor) for each in self.parameters):
            raise InputError("phalanx.AdaGC takes at least one tensor, and nothing else. Give it model.parameters().")
        # After a forward pass, a sharded model may show a gathered weight in place of its shard.
        self.parameters = [getattr(each, "stands_for", each) for each in self.parameters]
        settings = _checked("AdaGC", AdaGCSettings, ratio=ratio, beta=beta, warmup_steps=warmup_steps)
        limit = _checked("AdaGC", OptimizerSettings, max_grad_norm=max_grad_norm).max_grad_norm
        self._thresholds = ClipThresholds(len(self.parameters), settings, limit, self.parameters[0].device)

    @torch.no_grad()
    def step(self) -> Tensor:
        """Clips in place and returns the norm before clipping. If that is not finite, nothing has changed."""
        if any(hasattr(each, "_replaced_by_shard") for each in self.parameters):
            raise InputError("phalanx.AdaGC holds the parameters from before sharding. Make it after phalanx.shard.")
        grads = {at: _local_grad(each) for at, each in enumerate(self.parameters) if each.grad is not None}
        squares = self._squares(grads)
        total = squares.sum().sqrt()
        factors = self._thresholds.clip(squares.sqrt(), total)
        for at, grad in grads.items():
            grad.mul_(factors[at].to(grad.device))
        return total

    def restart(self) -> None:
        """Runs the warm-up again, as it should after a smaller batch, a longer context or another mix of data."""
        self._thresholds.restart()

    def state_dict(self) -> dict[str, Tensor]:
        """Returns the whole state, which is the same on every rank."""
        return {"gamma": self._thresholds.gamma.clone(), "steps": self._thresholds.steps.clone()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if len(state["gamma"]) != len(self.parameters):
            raise InputError(f"phalanx.AdaGC has {len(self.parameters)} tensors, and the state {len(state['gamma'])}.")
        self._thresholds.gamma.copy_(state["gamma"])
        self._thresholds.steps.copy_(state["steps"])

    def _squares(self, grads: dict[int, Tensor]) -> Tensor:
        """Returns each gradient's sum of squares, with one all-reduce for each mesh axis that shards some."""
        gamma = self._thresholds.gamma
        squares = [gamma.new_zeros(())] * len(gamma)
        for at, grad in grads.items():
            norm = torch.linalg.vector_norm(grad, dtype=torch.promote_types(grad.dtype, torch.float32))
            squares[at] = norm.to(gamma).square()
        sharded_by: dict[Any, list[int]] = defaultdict(list)
        for at, each in enumerate(self.parameters):
            if isinstance(each, DTensor):
                for axis, placement in enumerate(each.placements):
                    if not placement.is_replicate():
                        sharded_by[each.device_mesh, axis].append(at)
        for (mesh, axis), members in sharded_by.items():
            sums = torch.stack([squares[at] for at in members]).to(mesh.device_type)
            dist.all_reduce(sums, group=mesh.get_group(axis))
            for at, whole in zip(members, sums.to(gamma.device), strict=True):
                squares[at] = whole
        return torch.stack(squares)


class SPAM(torch.optim.Optimizer):
    """Spike-aware Adam with momentum reset, with its authors' defaults. It never communicates.

    Args:
        period: steps from one reset of the moments to the next.
        warmup_steps: steps after a reset over which the rate climbs back.
        threshold: the most that an element's square may be, as a multiple of its second moment.
        grace_steps: steps after a reset in which nothing is clipped.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        period: int = _SPAM.period,
        warmup_steps: int = _SPAM.warmup_steps,
        threshold: float = _SPAM.threshold,
        grace_steps: int = _SPAM.grace_steps,
    ) -> None:
        adam = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        own = {"period": period, "warmup_steps": warmup_steps, "threshold": threshold, "grace_steps": grace_steps}
        _checked("SPAM", OptimizerSettings, **adam)
        _checked("SPAM", SpamSettings, **own)
        super().__init__(params, adam | own)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            settings = _checked("SPAM", SpamSettings, **{key: group[key] for key in SpamSettings.model_fields})
            rates: dict[int, spam.Rates] = {}
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]
                if not state:
                    state["step"] = torch.zeros((), dtype=torch.float64, device="cpu")
                    state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
                step = int(state["step"].add_(1))
                if step not in rates:
                    count = torch.tensor(step, dtype=torch.float64, device="cpu")
                    rates[step] = spam.rates_at(count, float(group["lr"]), group["betas"], settings)
                values, first, second = map(_local, (weight, state["exp_avg"], state["exp_avg_sq"]))
                spam.update(
                    values, _local_grad(weight), first, second, rates[step], group["eps"], group["weight_decay"]
                )
        return loss


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _local_grad(weight: Tensor) -> Tensor:
    assert weight.grad is not None
    if weight.grad.is_sparse:
        raise InputError("phalanx.AdaGC and phalanx.SPAM take dense gradients. Make the embedding with sparse=False.")
    if isinstance(weight, DTensor) and isinstance(weight.grad, DTensor) and weight.grad.placements != weight.placements:
        # Sequence parallelism leaves a norm's gradient as a sum still to be taken.
        weight.grad = weight.grad.redistribute(placements=weight.placements)
    return _local(weight.grad)


def _checked(name: str, kind: type[Checked], **values: Any) -> Checked:
    try:
        return kind(**values)
    except ValidationError as error:
        raise InputError(f"phalanx.{name}: {explain(error.errors()[0]).replace('optimizer.spam.', '')}") from None

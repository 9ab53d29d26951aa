"""Keeps a parameter's gradient, wherever FSDP2 has it, as the user's loop sees it: on the shard, and nowhere else."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from phalanx.distributed import torch_private
from phalanx.distributed.shard_api.arguments import refusal

NOT_AVERAGED = "the gradients are not yet averaged. Run a step's last micro-batch outside no_sync"
_DESCRIBING = {"__get__", "size", "dim", "numel", "element_size", "is_floating_point", "requires_grad_", "detach_"}


@dataclass(eq=False)
class Weight:
    """One parameter: its shard, its whole weight, and where its gradient is."""

    name: str
    shard: nn.Parameter
    whole: nn.Parameter
    """The whole weight is the same object at every gathering; in between it holds no memory."""
    dtype: torch.dtype
    """Holds the shard's dtype, as FSDP2 knows it."""
    version: int
    """Holds the version counter of the whole weight, which nothing may change."""
    has_grad: bool = False
    """Says whether this rank would have a gradient on one device. FSDP2 is given zeros for those that would not."""
    dropped: bool = False
    """Says whether the loop has cleared a gradient of which FSDP2 still holds a part."""
    _placeholder: Tensor | None = None
    _reduced: Tensor | None = None
    _hooks: tuple[RemovableHandle, ...] = ()
    _interrupted: bool = False

    @property
    def awaits_averaging(self) -> bool:
        return self._placeholder is not None and self.shard.grad is self._placeholder

    def hide_grad(self) -> None:
        """Puts a placeholder in `.grad`, after a backward pass in `no_sync`."""
        empty = torch.empty((), dtype=self.shard.dtype, device=self.shard.device)
        placeholder = empty.expand(self.shard.shape).as_subclass(Unaveraged)
        vars(placeholder)["weight"] = self
        self._reduced, self._placeholder = self.shard.grad, placeholder
        self.shard.grad = placeholder

    def restore_grad(self) -> None:
        """Undoes `hide_grad` before more is added to the gradient, unless the loop has cleared it since."""
        if self._placeholder is None:
            return
        if self.awaits_averaging:
            self.shard.grad = self._reduced
        else:
            self.dropped = True
        self._placeholder = self._reduced = None

    def watch_shard(self) -> None:
        """Hooks the shard's own gradient, which a penalty on the weights produces. Call this once the shard trains."""
        for hook in self._hooks:
            hook.remove()
        before, after = self._before_shard_gradient, self._after_shard_gradient
        self._hooks = self.shard.register_hook(before), self.shard.register_post_accumulate_grad_hook(after)

    def has_user_hook(self) -> bool:
        own = 1 if self._hooks else 0
        return torch_private.count_gradient_hooks(self.shard) > own

    def _before_shard_gradient(self, grad: Any) -> Tensor:
        self.has_grad, self._interrupted = True, self.awaits_averaging
        self.restore_grad()
        return grad.redistribute(placements=cast(DTensor, self.shard).placements)

    def _after_shard_gradient(self, _: Tensor) -> None:
        if self._interrupted:
            self._interrupted = False
            self.hide_grad()

    def show_shard_through_whole(self, show: bool) -> None:
        vars(self.whole)["stands_for"] = self.shard
        self.whole.__class__ = Gathered if show else nn.Parameter


class Unaveraged(Tensor):
    """Stands in `.grad` while the real gradient is spread over FSDP2's buffers. It holds no memory.

    So every way of clearing a gradient is noticed, and reading one is refused, since it would differ between ranks.
    """

    weight: Weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.detach, Tensor.data.__get__):  # type: ignore[attr-defined]
            return args[0]
        if func.__name__ in ("zero_", "_foreach_zero_"):
            grads = args[0] if func.__name__ == "_foreach_zero_" else args[:1]
            for grad in grads:
                if isinstance(grad, Unaveraged):
                    grad.weight.shard.grad = torch.zeros_like(grad.weight.shard)
                else:
                    grad.zero_()
            return args[0]
        if func.__name__ in _DESCRIBING:
            return super().__torch_function__(func, types, args, kwargs)
        raise refusal(NOT_AVERAGED)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<the gradient of {self.weight.name}, not yet averaged>"


class Gathered(nn.Parameter):
    """A whole weight between two passes, when `model.parameters()` may give it in place of its shard.

    Clipping, clearing, freezing and changes to `.data` then reach the shard through it.
    """

    stands_for: nn.Parameter

    @property
    def data(self) -> Tensor:
        return self.stands_for.data

    @data.setter
    def data(self, value: Tensor) -> None:
        self.stands_for.data = value

    @property
    def grad(self) -> Tensor | None:
        return self.stands_for.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.stands_for.grad = value

    @property
    def requires_grad(self) -> bool:
        return self.stands_for.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        self.stands_for.requires_grad_(mode)
        return super().requires_grad_(mode)

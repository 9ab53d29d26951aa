"""The two ends of the decoder, both split over the vocabulary: the embedding, and the head with its loss."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from phalanx.distributed.collectives import all_gather, reduce_scatter
from phalanx.distributed.mesh import Axis
from phalanx.model.forward_context import ForwardContext, TeacherOutputs
from phalanx.model.module import UnitModule, rms_norm
from phalanx.spec.layout.layout import even_split
from phalanx.spec.layout.sharding import FsdpUnit
from phalanx.spec.model.loss import loss_chunk_tokens
from phalanx.spec.model.shape import ModelShape


class Embedding(UnitModule):
    embedding: Tensor

    def __init__(self, unit: FsdpUnit, dtype: torch.dtype, shape: ModelShape, tp: Axis) -> None:
        super().__init__(unit, dtype)
        self.tp, self.own = tp, even_split(shape.vocab, tp.size, tp.index)
        self.frozen_row = None
        if shape.pad_token is not None and shape.pad_token in self.own:
            self.frozen_row = shape.pad_token - self.own.start

    def forward(self, tokens: Tensor) -> Tensor:
        if self.tp.size == 1:
            return F.embedding(tokens, self.embedding, self.frozen_row)
        rows = tokens - self.own.start
        held = rows.clamp(0, len(self.own) - 1)
        found = F.embedding(held, self.embedding, self.frozen_row) * (held == rows)[:, None]
        return reduce_scatter(found, self.tp)


class Head(UnitModule):
    norm: Tensor
    output: Tensor

    def __init__(self, unit: FsdpUnit, dtype: torch.dtype, shape: ModelShape, tp: Axis) -> None:
        super().__init__(unit, dtype)
        self.shape, self.tp, self.own = shape, tp, even_split(shape.vocab, tp.size, tp.index)
        self.log_sum_exp: Callable[..., tuple[Tensor, Tensor]] = _log_sum_exp
        self.logit_grad: Callable[..., Tensor] = _logit_grad
        self.grads_in_forward = True
        """Saves computing the logits twice, but holds a gradient of the output matrix until the backward pass."""

    def forward(
        self,
        hidden: Tensor,
        tied: Tensor | None,
        targets: Tensor | None,
        weights: Tensor,
        forward_context: ForwardContext,
    ) -> Tensor:
        """This tensor rank's term of the weighted sum of cross-entropies; without targets, of the logits."""
        hidden, output = rms_norm(hidden, self.norm, self.shape.norm_eps), self.output if tied is None else tied
        if forward_context.teaches:
            forward_context.teacher_outputs.append(TeacherOutputs(hidden, output.detach()))
            return hidden.new_zeros(())
        hidden = all_gather(hidden, self.tp)
        if targets is None:
            logits = output @ (weights.to(hidden.dtype) @ hidden)
            return F.pad(logits, (self.own.start, self.shape.vocab - self.own.stop))
        if torch.is_grad_enabled():
            return _CrossEntropy.apply(hidden, output, targets - self.own.start, weights, self, forward_context)
        return self.cross_entropy(hidden, output, targets - self.own.start, weights, 0.0, None, with_grads=False)[0]

    def cross_entropy(
        self,
        hidden: Tensor,
        output: Tensor,
        targets: Tensor,
        weights: Tensor,
        z_weight: float,
        teacher_output: TeacherOutputs | None,
        with_grads: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor, Tensor]:
        """The loss, the z-loss, the KL, and the gradients for `hidden` and `output`, a chunk of logits at a time.

        The gradients are those of the z-loss plus the loss or, with a lesson, plus the KL from the teacher.
        """
        loss = hidden.new_zeros((), dtype=torch.float64)
        kl = torch.zeros_like(loss) if teacher_output else None
        teacher_output = teacher_output and teacher_output._replace(hidden=all_gather(teacher_output.hidden, self.tp))
        z_loss, boost = torch.zeros_like(loss) if z_weight else None, None
        hidden_grad = torch.empty_like(hidden if with_grads else hidden[:0])
        output_grad = torch.zeros_like(output if with_grads else output[:0], dtype=weights.dtype)
        size = loss_chunk_tokens(self.shape, self.tp.size, len(hidden), on_cpu=hidden.is_cpu)
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            logits = hidden[chunk] @ output.T
            wanted = targets[chunk]
            total, target_logit = self._normaliser(logits, wanted)
            loss += ((total.double() / self.tp.size - target_logit) * weights[chunk]).sum()
            if z_loss is not None:
                z_loss += (total.double().square() * weights[chunk]).sum() * (z_weight / self.tp.size)
                boost = 1 + 2 * z_weight * total
            if teacher_output and kl is not None:
                taught = teacher_output.hidden[chunk] @ teacher_output.output.T
                wanted, terms = _divergence(taught, self._normaliser(taught, wanted)[0], logits, total)
                kl += (terms.double() * weights[chunk]).sum()
            if with_grads:
                self.logit_grad(logits, total, wanted, weights[chunk], boost)
                torch.mm(logits, output, out=hidden_grad[chunk])
                _add_product(output_grad, logits.T, hidden[chunk])
        return loss, z_loss, kl, hidden_grad, output_grad.to(output.dtype)

    def _normaliser(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's log-sum-exp over the whole vocabulary, and this rank's term of its target's logit."""
        total, target_logit = self.log_sum_exp(logits, targets)
        return all_gather(total[None], self.tp).logsumexp(0) if self.tp.size > 1 else total, target_logit


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        output: Tensor,
        targets: Tensor,
        weights: Tensor,
        head: Head,
        forward_context: ForwardContext,
    ) -> Tensor:
        ctx.head, goal = (
            head,
            (
                forward_context.z_weight,
                forward_context.teacher_outputs.popleft() if forward_context.teacher_outputs else None,
            ),
        )
        loss, z_loss, kl, *grads = head.cross_entropy(hidden, output, targets, weights, *goal, head.grads_in_forward)
        ctx.grads = grads
        if kl is not None:
            forward_context.divergences.append(kl)
        if z_loss is not None:
            forward_context.z_losses.append(z_loss)
        if not head.grads_in_forward:
            ctx.save_for_backward(hidden, output, targets, weights)
            ctx.goal = goal
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None, None, None]:
        grads, ctx.grads = ctx.grads, None
        if not ctx.head.grads_in_forward:
            grads = ctx.head.cross_entropy(*ctx.saved_tensors, *ctx.goal, with_grads=True)[-2:]
        return grads[0].mul_(grad), grads[1].mul_(grad), None, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total` may be fp32 where the factors are bf16. Only CUDA can then add inside the product."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


def _log_sum_exp(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Also returns each target's logit, or zero where another tensor rank holds it."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    held = targets.clamp(0, logits.shape[1] - 1)
    return logits.logsumexp(1), logits.gather(1, held[:, None])[:, 0] * (held == targets)


def _divergence(taught: Tensor, taught_total: Tensor, logits: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
    """The teacher's probabilities for this rank's words, and those words' term of each token's KL."""
    teacher = taught - taught_total[:, None]
    probabilities = teacher.exp()
    return probabilities, teacher.sub_(logits).add_(total[:, None]).mul_(probabilities).sum(1)


def _logit_grad(logits: Tensor, total: Tensor, targets: Tensor, weights: Tensor, boost: Tensor | None) -> Tensor:
    """Overwrites the logits with their gradient. The z-loss's is a multiple of the softmax, which `boost` adds.

    `targets` are tokens, or a probability for each logit.
    """
    if targets.ndim == 1:
        targets = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    slope = (logits - total[:, None]).exp_()
    if boost is not None:
        slope *= boost[:, None]
    return logits.copy_(slope.sub_(targets.to(total.dtype)).mul_(weights[:, None]))

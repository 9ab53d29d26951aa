"""All the tensors that a run carries from one step to the next."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from phalanx.distributed import torch_private
from phalanx.distributed.shards import ParameterShard, TensorShard
from phalanx.spec.job import Job
from phalanx.spec.model.parameters import router_biases
from phalanx.train.optim.adagc import AdaptiveClipping
from phalanx.train.optim.adamw import AdamW
from phalanx.train.optim.spam import Spam


class TrainState:
    def __init__(self, job: Job, shards: Sequence[ParameterShard], device: torch.device) -> None:
        self.shards = shards
        self.optimizer = (Spam if job.run.optimizer.name == "spam" else AdamW)(
            [shard.weight for shard in shards],
            job.run.optimizer,
            on_host="optimizer" in job.layout.offload,
            exact=job.run.train.numerics == "exact",
        )
        self.adagc = AdaptiveClipping(job, shards, device) if job.run.optimizer.clip == "adagc" else None
        experts = job.shape.experts.count if job.shape.experts else 0
        self.expert_load = torch.zeros(experts, dtype=torch.float64, device=device)
        """Tokens that each expert took in the last step that was applied."""
        self._bias_rate, self._bias_table = job.run.moe.bias_rate, router_biases(job.shape)
        self.router_biases = {
            layer: torch.zeros(experts, dtype=shards[0].weight.dtype, device=device) for layer in self._bias_table
        }
        """By layer. Every rank has all of them, and moves them by the same whole counts."""
        self.placement: dict[str, Tensor] = {}
        """Filled by `train.placement`, which alone changes it."""
        self._waits: list[Callable[[], object]] = []

    def before_next_change(self, wait: Callable[[], object]) -> None:
        """Takes the wait for a snapshot or a checkpoint that is still being copied from the state."""
        self._waits.append(wait)

    def wait_for_copies(self) -> None:
        """Whatever writes to the state calls this first."""
        while self._waits:
            self._waits.pop()()

    def update(self, grads: Sequence[Tensor], norm: Tensor, layer_load: Tensor, sequences: int, lr: float) -> None:
        """Every rank calls this together. Changes nothing if `norm` is not finite."""
        self.wait_for_copies()
        if self.adagc:
            self.adagc.clip(grads, norm, sequences)
        self.optimizer.step([shard.weight for shard in self.shards], grads, norm, lr)
        self.expert_load.copy_(torch.where(norm.isfinite(), layer_load.sum(0), self.expert_load))
        if biases := list(self.router_biases.values()):
            # The sign of mean - load, from whole numbers alone.
            wanting = (layer_load.sum(1, keepdim=True) - layer_load * layer_load.shape[1]).sign() * norm.isfinite()
            moves = (self._bias_rate * wanting).to(biases[0].dtype).unbind()
            torch_private.foreach_add_(biases, [moves[layer] for layer in self.router_biases])

    def follow_experts(self) -> None:
        """After the shards have come to hold other experts."""
        if self.adagc:
            self.adagc.follow_experts()

    def reset_moments(self) -> None:
        """The optimizer starts as new, with its bias correction and SPAM's cycle. AdaGC keeps what it has learnt."""
        self.wait_for_copies()
        self.optimizer.reset()

    def forget_updates(self) -> None:
        self.reset_moments()
        for values in (self.expert_load, *self._optional().values()):
            values.zero_()

    def weights(self, prefix: str = "") -> list[TensorShard]:
        tensor_shards = [
            tensor_shard for shard in self.shards for tensor_shard in shard.tensor_shards(shard.weight, prefix)
        ]
        for layer, bias in self._bias_table.items():
            tensor_shards.append(
                TensorShard(prefix + bias.name, bias.shape, (0,), self.router_biases[layer], dist.get_rank() == 0)
            )
        return tensor_shards

    def tensor_shards(self) -> list[TensorShard]:
        """Everything, under the names that it has in a checkpoint."""
        tensor_shards = self.weights("weights/")
        for shard, exp_avg, exp_avg_sq in zip(
            self.shards, self.optimizer.exp_avg, self.optimizer.exp_avg_sq, strict=True
        ):
            tensor_shards += shard.tensor_shards(exp_avg, "exp_avg/") + shard.tensor_shards(exp_avg_sq, "exp_avg_sq/")
        always = {"optimizer/updates": self.optimizer.updates, "routing/load": self.expert_load}
        return tensor_shards + _on_every_rank(always, optional=False) + _on_every_rank(self._optional(), optional=True)

    def placement_tensor_shards(self) -> list[TensorShard]:
        return _on_every_rank(self.placement, optional=True)

    def _optional(self) -> dict[str, Tensor]:
        """The state of methods that a resumed run may switch on. Zeros are a fresh start."""
        state = {f"optimizer/adagc/{name}": each for name, each in self.adagc.state().items()} if self.adagc else {}
        if isinstance(self.optimizer, Spam):
            state["optimizer/spam/forgotten"] = self.optimizer.forgotten
        return state | self.placement


def _on_every_rank(tensors: dict[str, Tensor], optional: bool) -> list[TensorShard]:
    primary = dist.get_rank() == 0
    return [
        TensorShard(name, (len(each),), (0,), each, primary, optional) for name, each in tensors.items() if len(each)
    ]

"""All the tensors that a run carries from one step to the next."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from phalanx.model.piece import Piece
from phalanx.optim.adamw import AdamW
from phalanx.parallel.shard import Shard
from phalanx.spec.job import Job


class TrainState:
    def __init__(self, job: Job, shards: Sequence[Shard], device: torch.device) -> None:
        self.shards = shards
        self.optimizer = AdamW(
            [shard.weight for shard in shards],
            job.run.optimizer,
            on_host="optimizer" in job.layout.offload,
            exact=job.run.train.numerics == "exact",
        )
        experts = job.shape.experts.count if job.shape.experts else 0
        self.expert_load = torch.zeros(experts, dtype=torch.float64, device=device)
        """Tokens that each expert took in the last step that was applied."""

    def update(self, grads: Sequence[Tensor], norm: Tensor, expert_load: Tensor, lr: float) -> None:
        self.optimizer.step([shard.weight for shard in self.shards], grads, norm, lr)
        self.expert_load.copy_(torch.where(norm.isfinite(), expert_load, self.expert_load))

    def forget_updates(self) -> None:
        for values in (*self.optimizer.exp_avg, *self.optimizer.exp_avg_sq, self.optimizer.updates, self.expert_load):
            values.zero_()

    def weights(self, prefix: str = "") -> list[Piece]:
        return [piece for shard in self.shards for piece in shard.pieces(shard.weight, prefix)]

    def pieces(self) -> list[Piece]:
        """Everything, under the names that it has in a checkpoint."""
        pieces = self.weights("weights/")
        for shard, exp_avg, exp_avg_sq in zip(
            self.shards, self.optimizer.exp_avg, self.optimizer.exp_avg_sq, strict=True
        ):
            pieces += shard.pieces(exp_avg, "exp_avg/") + shard.pieces(exp_avg_sq, "exp_avg_sq/")
        for name, values in (("optimizer/updates", self.optimizer.updates), ("routing/load", self.expert_load)):
            if len(values):
                pieces.append(Piece(name, (len(values),), (0,), values, primary=dist.get_rank() == 0))
        return pieces

"""The validation loss.

A few generated tokens at the end of a run, from the model as it lies sharded.
"""

import operator
import time
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from phalanx.data.corpus import Corpus
from phalanx.data.stream import Samples, ValidationSet
from phalanx.distributed.collectives import gather_json
from phalanx.train.batch import Together, cut_micro_batch, read_batch
from phalanx.train.engine import Engine
from phalanx.train.interruptions import Interruptions
from phalanx.train.progress import Progress


class Evaluator:
    def __init__(self, engine: Engine, validation: ValidationSet, together: Together) -> None:
        self._engine, self._validation, self._together = engine, validation, together
        self._reference_losses: dict[str, float] = {}

    def losses(self) -> dict[str, float]:
        """Fields for the `eval` event. A reference model never changes, so its loss is computed once."""
        loss = validation_loss(self._engine, self._validation, self._together)
        for name, reference in self._engine.reference_engines().items():
            if name not in self._reference_losses:
                self._reference_losses[name] = validation_loss(reference, self._validation, self._together)
        return {"loss": loss, **self._reference_losses}


def validation_loss(engine: Engine, validation: ValidationSet, together: Together = operator.call) -> float:
    """The mean over the same samples every time, spread evenly through the validation data."""
    job = engine.job
    count = min(len(validation), job.run.train.eval_samples)
    # Whole micro-batches at a time, so that each holds the same samples on any number of ranks.
    stride = -(-job.timeline.batch_at(0) // job.micro_batch) * job.micro_batch
    total = 0.0

    def read(first: int, rows: Sequence[int]) -> Samples:
        return validation.read([(first + row) * len(validation) // count for row in rows])

    try:
        for first in range(0, count, stride):
            batch = together(partial(read_batch, partial(read, first), min(stride, count - first), job, engine.mesh))
            total += float(engine.infer(batch.micro_batches, "loss", 1 / (count * job.run.data.seq_len)))
    finally:
        engine.release()
    return total


PROMPT_TOKENS = 24
CONTEXT_TOKENS = 96
TEMPERATURE = 0.7
MOST_SECONDS = 3.0
"""Every token is a whole forward pass on every rank, so a large job stops short."""


def sample_text(engine: Engine, corpus: Corpus, progress: Progress, interruptions: Interruptions) -> tuple[str, str]:
    """Returns a prompt taken from the data and the model's continuation. All ranks call it together."""
    job, tokenizer = engine.job, corpus.tokenizer
    assert tokenizer is not None
    prompt = interruptions.read(lambda: corpus.train.read(progress.position, [0])).tokens[0, :PROMPT_TOKENS].tolist()
    tokens, generator = list(prompt), torch.Generator().manual_seed(job.run.seed)
    deadline = time.monotonic() + MOST_SECONDS
    with torch.compiler.set_stance("force_eager"):
        for _ in range(job.run.train.sample_tokens):
            interruptions.check_stop()
            logits = next_token_logits(engine, tokens[-min(CONTEXT_TOKENS, job.run.data.seq_len) :])
            chances = (logits[: tokenizer.vocab_size].cpu().nan_to_num() / TEMPERATURE).softmax(0).nan_to_num(1.0)
            choice = int(torch.multinomial(chances, 1, generator=generator))
            choice, late = gather_json([choice, time.monotonic() > deadline], engine.mesh.device)[0]
            tokens.append(choice)
            if late:
                break
    engine.release()
    return tokenizer.decode(prompt), tokenizer.decode(tokens[len(prompt) :])


def next_token_logits(engine: Engine, tokens: list[int]) -> torch.Tensor:
    last_only = np.zeros((1, len(tokens)), dtype=bool)
    last_only[0, -1] = engine.mesh.coordinates.dp == 0
    samples = Samples(np.array([[*tokens, 0]], dtype=np.int64), None)
    return engine.infer([cut_micro_batch(samples, 1, engine.mesh, loss_weights=last_only)], "logits")

"""Holds the size of the chunks in which the cross-entropy is computed. The engine and the planner both use it."""

from phalanx.spec.model.shape import ModelShape


def loss_chunk_tokens(shape: ModelShape, tp: int, tokens: int, on_cpu: bool) -> int:
    """Counts the tokens whose logits are held at once: enough for efficient matmuls, few enough for a CPU's cache."""
    logits = 2**22 if on_cpu else 2**28
    most = max(logits // -(-shape.vocab // tp), 256)
    chunks = -(-tokens // most)
    return -(-tokens // chunks)

"""Saving and restoring the training state from inside a run. The formats are in `phalanx.checkpoint`."""

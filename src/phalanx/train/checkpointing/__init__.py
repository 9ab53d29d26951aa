"""Saves and restores the training state from inside a run. The formats are in `phalanx.checkpoint`."""

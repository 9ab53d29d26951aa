"""Checkpoints and snapshots: the format, retention, saving and loading."""

"""Provides metadata for the checkpoints and snapshots of tests that run no training loop."""

from phalanx.checkpoint.metadata import CheckpointMetadata, SnapshotMetadata


def metadata(**fields):
    return CheckpointMetadata(**{"tokens": 0, "data": {}, "config": {}, "shape": {}} | fields)


def snapshot_metadata(**fields):
    return SnapshotMetadata(checkpoint=metadata(**fields))

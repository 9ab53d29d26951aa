"""This package holds distributed checkpoints and in-memory snapshots: the format, saving, resharding on load, retention
and resuming.
"""

"""The run folder on disk: its lock, and the manifests, checksums and retention of checkpoints."""

"""A run's files: atomic writes, locks and fencing."""

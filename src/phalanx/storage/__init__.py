"""A run's files: the `Storage` interface and its folder implementation, atomic writes, locks and fencing."""

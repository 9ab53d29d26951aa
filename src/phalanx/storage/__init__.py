"""This package holds a run's files: the `Storage` interface and its folder implementation, atomic writes, locks and
fencing.
"""

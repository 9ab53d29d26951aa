"""Implements token dispatch and combine for expert parallelism. An algorithm plans a `Route`, which the dispatcher
follows.
"""

"""Starts, watches and kills the processes of one node's ranks."""

"""The agent is the one process on each node that outlives its ranks."""

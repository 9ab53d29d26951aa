"""The agent: one process a node, which outlives its ranks."""

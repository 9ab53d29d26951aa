"""The processes of one node's ranks."""

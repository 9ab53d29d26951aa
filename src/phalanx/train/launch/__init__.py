"""Starts a run on this node. The launcher never imports PyTorch, except where it is itself a rank."""

"""What fits, what is fastest, what it costs and how far to trust the answer. Nothing here imports PyTorch."""

"""Shows that a layout computes what one device would. Only `worker`, which runs on the ranks, imports PyTorch."""

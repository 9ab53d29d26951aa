"""Shows that a layout computes what one device would. Only `worker` imports PyTorch."""

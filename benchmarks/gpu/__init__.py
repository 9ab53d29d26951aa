"""What `scripts/gpu` runs."""

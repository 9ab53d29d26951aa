"""This package holds what `scripts/gpu` runs."""

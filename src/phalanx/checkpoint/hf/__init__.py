"""Hugging Face weights in, and exports out."""

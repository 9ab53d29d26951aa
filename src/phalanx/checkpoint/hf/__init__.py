"""Loads pretrained Hugging Face weights, and exports checkpoints as Hugging Face models."""

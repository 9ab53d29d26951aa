"""Reads Hugging Face configs, model folders and the hub."""

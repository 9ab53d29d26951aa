"""The formats of token files."""

"""A file for each axis, and one function that applies them."""

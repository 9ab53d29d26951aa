"""A model's shape, and the table of its parameters."""

"""This package holds a model's shape, and the table of its parameters."""

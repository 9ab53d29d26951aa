"""One decoder for every family, and the function that parallelises it."""

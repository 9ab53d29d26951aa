"""This package holds the memory model: the peak of live tensors on the busiest device."""

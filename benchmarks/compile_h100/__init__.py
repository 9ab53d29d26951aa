"""Compiles blocks for an H100 without one, to find what only the compiler for a GPU refuses."""

"""The engine that takes a step, and the loop around it."""

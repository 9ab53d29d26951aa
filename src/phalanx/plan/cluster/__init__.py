"""The hardware that a plan is made for."""

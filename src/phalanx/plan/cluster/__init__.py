"""This package describes the hardware that a plan is made for."""

"""This package does the work of the commands other than `train` and `plan`."""

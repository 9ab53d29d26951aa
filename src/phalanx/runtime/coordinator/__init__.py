"""This package holds the coordinator, which decides who runs. It is a state machine, and does no I/O."""

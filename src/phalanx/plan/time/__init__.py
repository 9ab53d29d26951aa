"""The model of step time and goodput."""

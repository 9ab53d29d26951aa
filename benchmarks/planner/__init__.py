"""Sets the planner's predictions beside published runs and beside Phalanx's own: `python -m benchmarks.planner`."""

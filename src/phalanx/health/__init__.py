"""Verdicts on a run, as pure functions of what was recorded."""

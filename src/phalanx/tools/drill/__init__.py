"""Rehearses a run under faults: for real on this machine, or on a virtual clock."""

"""This package holds the checks that decide whether a step counts: loss spikes and silent data corruption."""

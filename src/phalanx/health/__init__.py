"""Diagnoses hangs, silent data corruption, loss spikes, stragglers and failing hardware from what was recorded."""

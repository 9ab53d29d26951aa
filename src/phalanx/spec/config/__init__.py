"""Defines the settings of the run file, and reads it with its overrides."""

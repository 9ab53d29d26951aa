"""The run file: its settings, and reading it with its overrides."""

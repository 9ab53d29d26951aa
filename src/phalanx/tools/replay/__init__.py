"""Takes past steps again, and compares them with the log."""

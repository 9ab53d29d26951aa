"""What the commands other than `train` and `plan` do."""

"""Resolves the settings that are `auto`, from what the device offers or by measuring it."""

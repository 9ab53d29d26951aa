"""This package holds expert placement: which rank holds which expert, and the planning and migration that change it."""

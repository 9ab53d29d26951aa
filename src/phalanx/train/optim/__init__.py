"""This package holds optimizers, gradient clipping and learning-rate schedules."""

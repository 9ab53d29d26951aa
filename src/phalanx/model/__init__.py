"""This package holds the model: one decoder for every family, its loss, and the function that applies a
layout to it.
"""

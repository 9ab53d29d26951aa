"""This package holds the time model: kernels, collectives and pipeline schedules give the step time, and failures the
goodput.
"""

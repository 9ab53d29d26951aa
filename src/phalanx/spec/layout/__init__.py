"""This package describes parallel layouts: how ranks are arranged, which layouts are valid, and what
each rank holds.
"""

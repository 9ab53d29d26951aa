"""This package describes what a run is, without PyTorch: the run file, the model's shape, the layout and the parameter
table.
"""

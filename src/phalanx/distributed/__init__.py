"""This package holds process groups, collectives, ZeRO, offloading, and a file for each other axis of parallelism."""

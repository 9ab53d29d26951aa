"""Process groups, collectives, ZeRO, offloading, and a file for each other axis of parallelism."""

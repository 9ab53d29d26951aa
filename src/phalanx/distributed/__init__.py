"""Process groups, collectives, and a file for each axis of parallelism."""

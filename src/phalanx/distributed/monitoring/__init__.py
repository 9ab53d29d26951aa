"""This package holds what listens to collectives: the flight recorder, step timings and checksums."""

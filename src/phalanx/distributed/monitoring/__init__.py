"""What listens to collectives: the flight recorder, step timings and checksums."""

"""In this package nodes find each other, elect a leader and exchange heartbeats."""

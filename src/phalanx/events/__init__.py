"""The event log: the one record of what a run did."""

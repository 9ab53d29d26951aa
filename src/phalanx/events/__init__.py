"""The event log: the one record of what a run did."""

from phalanx.events.reader import read_events

__all__ = ["read_events"]

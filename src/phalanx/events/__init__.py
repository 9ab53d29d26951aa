"""The event log: the one record of what a run did."""

from phalanx.events.log import EventLog, plain, read_events

__all__ = ["EventLog", "plain", "read_events"]

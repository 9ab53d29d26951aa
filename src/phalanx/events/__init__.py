"""This package holds the event log, which is the one record of what a run did: its writer, its reader, sinks, alerts
and the display.
"""

from phalanx.events.reader import read_events

__all__ = ["read_events"]

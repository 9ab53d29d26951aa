"""Tells what a run did from its event log alone: the goodput ledger, `phalanx status`, `report` and `profile`."""

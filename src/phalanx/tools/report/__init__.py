"""What a run did, from its event log alone: goodput, status and the page."""

"""Saving, loading and exporting logical tensors, whatever the layout."""

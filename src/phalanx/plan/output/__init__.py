"""A plan as text and as a web page."""

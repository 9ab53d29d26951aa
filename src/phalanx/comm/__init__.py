"""Process groups, and the collectives that run on them."""

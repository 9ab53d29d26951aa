"""Writes, for `phalanx init`, the files of a small run that trains at once, offline."""

"""This package holds the elastic runtime, which starts, watches and restarts ranks. Nothing here holds a device."""

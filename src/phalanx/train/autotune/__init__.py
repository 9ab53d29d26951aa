"""Settings that are chosen by measurement, once for a run."""

"""How often to save."""

import math


def young_daly_seconds(stall_seconds: float, seconds_between_failures: float) -> float:
    """The work between checkpoints that loses least to stalls and failures together: Daly's form of Young's rule."""
    if stall_seconds >= 2 * seconds_between_failures or math.isinf(seconds_between_failures):
        return seconds_between_failures
    ratio = stall_seconds / (2 * seconds_between_failures)
    young = math.sqrt(2 * stall_seconds * seconds_between_failures)
    return young * (1 + math.sqrt(ratio) / 3 + ratio / 9) - stall_seconds

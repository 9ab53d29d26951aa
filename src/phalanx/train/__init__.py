"""Training consists of the engine that takes a step, the loop around it, and the launcher. `train` starts a run
from Python.
"""

from phalanx.train.api import train

__all__ = ["train"]

"""Whether another launcher has started this process as one of many."""

import os


def is_numbered() -> bool:
    """Alone, these two may number ranks or whole nodes: Kubeflow's Training Operator numbers pods with them."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def under_torchrun() -> bool:
    return is_numbered() and "LOCAL_RANK" in os.environ

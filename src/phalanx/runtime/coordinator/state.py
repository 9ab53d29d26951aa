"""Defines the coordinator's states, and the transitions between them. `coordinator.py` has the diagram."""

from enum import Enum, auto


class State(Enum):
    """What the coordinator is waiting for."""

    ELECTED = auto()
    """The coordinator has just taken the leader lease. It waits for the last coordinator's nodes, and learns their
    history."""
    RENDEZVOUS = auto()
    """No ranks run. The coordinator waits until it can start a generation, or end the job."""
    STARTING = auto()
    """The ranks join, load and compile, and have yet to take a step."""
    TRAINING = auto()
    """The ranks take steps."""
    STOPPING = auto()
    """The ranks have been asked to save and stop: on a signal, to grow, or to make way for a spare."""
    SAVING = auto()
    """Ranks that do not train write an in-memory snapshot to disk."""
    HALTING = auto()
    """The generation is fenced. The coordinator waits until each member has killed its ranks and sent its evidence, or
    is lost."""
    ENDED = auto()
    """The job has an outcome, which every node is told."""


RUNNING = frozenset({State.STARTING, State.TRAINING, State.STOPPING, State.SAVING})
"""In these states a generation may run."""

TRANSITIONS: dict[State, set[State]] = {
    State.ELECTED: {State.RENDEZVOUS, State.STARTING, State.ENDED},
    State.RENDEZVOUS: {State.STARTING, State.SAVING, State.ENDED},
    State.STARTING: {State.TRAINING, State.STOPPING, State.HALTING},
    State.TRAINING: {State.STOPPING, State.HALTING},
    State.STOPPING: {State.HALTING},
    State.SAVING: {State.HALTING},
    State.HALTING: {State.RENDEZVOUS, State.ENDED},
    State.ENDED: set(),
}

"""Turns away the nodes that lack the job's data, tokenizer or model config, or that have other contents in them."""

from collections import Counter
from collections.abc import Collection

from phalanx.runtime.coordinator.event_buffer import EventBuffer
from phalanx.runtime.coordinator.membership import Node, have_begun
from phalanx.runtime.coordinator.rendezvous_timer import FIRST_RENDEZVOUS_SECONDS, ElasticConfig
from phalanx.runtime.faults import Fault

NOT_PUT_TO_A_VOTE = ("model.source", "data.tokenizer")
"""The nodes do not vote on these keys. The first coordinator has checked its own against the run's checkpoints, and
kept its tokenizer for exports."""


def other_contents(node: str, own: dict[str, str], other_node: str, other: dict[str, str]) -> str | None:
    """Returns why `node` cannot train with `other_node`, or None if their digests agree."""
    for key, digest in own.items():
        if digest != other[key]:
            return f"{key} has other contents on node {node} than on node {other_node}. Give every node the same files."
    return None


class Admission:
    """Compares the digests of the nodes' inputs."""

    def __init__(self, config: ElasticConfig, events: EventBuffer, coordinator: str) -> None:
        self.refused: dict[str, str] = {}
        """Holds the reason for each refusal, by name. It holds until a node of that name comes again."""
        self._all_nodes = config.all_nodes
        self._events = events
        self._coordinator = coordinator
        self._known: set[Node] = set()
        self._last_arrival: float | None = None
        """Holds the time when digests last came, or None if all have been compared."""

    def note_heartbeat(self, node: Node, now: float) -> None:
        inputs = node.heartbeat.inputs
        if node.heartbeat is node.first_heartbeat:
            self.refused.pop(node.name, None)
        if inputs and inputs.refusal:
            self._refuse(node.name, inputs.refusal)
        elif inputs and node not in self._known:
            self._known.add(node)
            self._last_arrival = now

    def review(self, nodes: Collection[Node], now: float) -> bool:
        """Refuses the nodes whose inputs are not the job's. Returns False while it is unknown which those are."""
        if self._last_arrival is None:
            return True
        self._known &= set(nodes)
        contents = {}
        for node in nodes:
            if node.heartbeat.inputs and node.heartbeat.inputs.contents:
                contents[node] = node.heartbeat.inputs.contents
        if len({tuple(each.values()) for each in contents.values()}) > 1:
            reference = self._choose_reference(contents, waited=now - self._last_arrival)
            if reference is None:
                return False
            for node, own in contents.items():
                if reason := other_contents(node.name, own, reference.name, contents[reference]):
                    self._refuse(node.name, reason)
        self._last_arrival = None
        return True

    def _choose_reference(self, contents: dict[Node, dict[str, str]], waited: float) -> Node | None:
        """Returns the node with whose data the others must agree, or None while that is undecided. A node that has
        trained is right about the data. Before that most nodes are, and in a tie the coordinator.
        """
        if have_begun(contents):
            return max(contents, key=lambda node: (node.heartbeat.generation, len(node.heartbeat.snapshot_shards)))
        own = next((each for node, each in contents.items() if node.name == self._coordinator), None)
        if own is None:
            return None
        voters = [node for node, each in contents.items() if all(each[key] == own[key] for key in NOT_PUT_TO_A_VOTE)]
        ballots = {node: tuple(contents[node].values()) for node in voters}
        votes = Counter(ballots.values())
        all_heard = len({node.name for node in contents} | self.refused.keys()) >= self._all_nodes
        if not (all_heard or 2 * max(votes.values()) > self._all_nodes or waited > FIRST_RENDEZVOUS_SECONDS):
            return None
        return max(voters, key=lambda node: (votes[ballots[node]], node.name == self._coordinator))

    def _refuse(self, name: str, reason: str) -> None:
        if name not in self.refused:
            self.refused[name] = reason
            self._events.incident(Fault("storage", "inputs", reason, node=name), f"refused node {name}")

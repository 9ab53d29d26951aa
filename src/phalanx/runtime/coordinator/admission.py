"""The nodes that a coordinator turns away because they lack the job's data, tokenizer or model config."""

from collections import Counter
from collections.abc import Collection

from phalanx.runtime.coordinator.event_buffer import EventBuffer
from phalanx.runtime.coordinator.membership import Node, have_begun
from phalanx.runtime.coordinator.rendezvous_timer import FIRST_ROLL_CALL_SECONDS, ElasticConfig
from phalanx.runtime.faults import Fault

NOT_PUT_TO_A_VOTE = ("model.source", "data.tokenizer")
"""The first coordinator has checked its own against the run's checkpoints, and kept its tokenizer for exports."""


def other_contents(node: str, own: dict[str, str], other_node: str, other: dict[str, str]) -> str | None:
    """Why `node` cannot train with `other_node`, if it cannot."""
    key = next((key for key in own if own[key] != other[key]), None)
    return key and f"{key} has other contents on node {node} than on node {other_node}. Give every node the same files."


class Admission:
    def __init__(self, rules: ElasticConfig, event_buffer: EventBuffer, coordinator: str) -> None:
        self.refused: dict[str, str] = {}
        """With the reason, until a node of that name comes again."""
        self.everyone = max(rules.sizes) + rules.spares
        self._event_buffer, self._coordinator = event_buffer, coordinator
        self._compared: set[Node] = set()
        self._news_at: float | None = None

    def hear(self, node: Node, now: float) -> None:
        inputs = node.status.inputs
        if node.status is node.greeting:
            self.refused.pop(node.name, None)
        if inputs and inputs.refusal:
            self._refuse(node.name, inputs.refusal)
        elif inputs and node not in self._compared:
            self._compared.add(node)
            self._news_at = now

    def review(self, nodes: Collection[Node], now: float) -> bool:
        """Refuses the nodes whose inputs are not the job's. Returns False while it is unknown which those are."""
        if self._news_at is None:
            return True
        self._compared &= set(nodes)
        contents = {node: inputs.contents for node in nodes if (inputs := node.status.inputs) and inputs.contents}
        if len({tuple(each.values()) for each in contents.values()}) > 1:
            if have_begun(contents):
                model: Node | None = max(contents, key=lambda node: (node.status.generation, len(node.status.held)))
            else:
                model = self._vote(contents, waited=now - self._news_at)
            if model is None:
                return False
            for node, own in contents.items():
                if reason := other_contents(node.name, own, model.name, contents[model]):
                    self._refuse(node.name, reason)
        self._news_at = None
        return True

    def _vote(self, contents: dict[Node, dict[str, str]], waited: float) -> Node | None:
        """Before the first start, most nodes are right about the data. In a tie the coordinator is."""
        own = next((each for node, each in contents.items() if node.name == self._coordinator), None)
        if own is None:
            return None
        voters = [node for node, each in contents.items() if all(each[key] == own[key] for key in NOT_PUT_TO_A_VOTE)]
        ballots = {node: tuple(contents[node].values()) for node in voters}
        votes = Counter(ballots.values())
        all_heard = len({node.name for node in contents} | self.refused.keys()) >= self.everyone
        if not (all_heard or 2 * max(votes.values()) > self.everyone or waited > FIRST_ROLL_CALL_SECONDS):
            return None
        return max(voters, key=lambda node: (votes[ballots[node]], node.name == self._coordinator))

    def _refuse(self, name: str, reason: str) -> None:
        if name not in self.refused:
            self.refused[name] = reason
            self._event_buffer.incident(Fault("storage", "inputs", reason, node=name), f"refused node {name}")

"""The nodes that a coordinator turns away because they lack the job's data, tokenizer or model config."""

from collections.abc import Collection

from phalanx.fleet.judgement import Fault
from phalanx.fleet.minutes import Minutes
from phalanx.fleet.roster import Node


class Admission:
    def __init__(self, minutes: Minutes) -> None:
        self.refused: dict[str, str] = {}
        """With the reason, until a node of that name comes again."""
        self._minutes = minutes

    def hear(self, node: Node) -> None:
        """Each node compares its own inputs with the terms of the first coordinator that it meets."""
        if node.status is node.greeting:
            self.refused.pop(node.name, None)
        if node.status.inputs and node.status.inputs.refusal:
            self._refuse(node.name, node.status.inputs.refusal)

    def compare(self, nodes: Collection[Node], coordinator: str) -> None:
        """A newcomer that takes over before it has met anyone opens the files as they are now. The job's come first."""
        digests = {node: inputs.digest for node in nodes if (inputs := node.status.inputs) and inputs.digest}
        if len(set(digests.values())) < 2:
            return
        eldest = max(
            digests, key=lambda node: (node.status.generation, len(node.status.held), node.name == coordinator)
        )
        for node, digest in digests.items():
            if digest != digests[eldest]:
                why = f"Node {node.name} has other data, tokenizer or model config than the job began with."
                self._refuse(node.name, f"{why} Start it again, and it takes the job's list of files.")

    def _refuse(self, name: str, reason: str) -> None:
        if name not in self.refused:
            self.refused[name] = reason
            self._minutes.incident(Fault("storage", "inputs", reason, node=name), f"refused node {name}")

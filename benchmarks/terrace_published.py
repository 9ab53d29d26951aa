"""Describes the cluster and the model of TerraceMoE's breakeven table (arXiv 2608.27874), which check Phalanx's cost
model.
"""

from typing import NamedTuple

from phalanx.model.moe.dispatch.cost_model import Machine

ASCEND = Machine({8: 111e-6, 16: 157e-6, 128: 378e-6}, 100e9, 100e9 / 1.03, 2150e-6 / 24576, 44e-6, 54 * 2**10)
"""These are the authors' constants, with `alpha` by the number of ranks."""


class Geometry(NamedTuple):
    """The defaults are those of the authors' breakeven table."""

    nodes: int = 16
    node_ranks: int = 8
    top_k: int = 6
    nodes_a_token: int = 2
    tokens: int = 4096
    row_bytes: int = 4096

    def one_hop(self, machine: Machine) -> float:
        return self._all_to_all(machine, self.nodes * self.node_ranks, self.top_k, machine.slow)

    def two_hops(self, machine: Machine) -> float:
        across = self._all_to_all(machine, self.nodes, self.nodes_a_token, machine.slow)
        within = self._all_to_all(machine, self.node_ranks, self.top_k, machine.fast)
        return across + within + machine.sync + machine.chain * self.tokens * self.top_k

    def gain(self, machine: Machine) -> float:
        return self.one_hop(machine) / self.two_hops(machine)

    def _all_to_all(self, machine: Machine, ranks: int, copies: int, bandwidth: float) -> float:
        to_each = self.tokens * copies * self.row_bytes / ranks
        return machine.alpha[ranks] + (ranks - 1) * (to_each + machine.half) / bandwidth

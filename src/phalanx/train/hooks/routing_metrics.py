"""Reports the `routing` event of a mixture of experts: where the tokens went, and what moving them cost."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from phalanx.distributed.collectives import all_gather_into
from phalanx.distributed.mesh import all_ranks
from phalanx.model.moe.dispatch.ep_group import DispatchTraffic
from phalanx.train.engine import Engine


class RoutingLog:
    """Measures the traffic of the steps that are reported. Every rank makes the same calls."""

    def __init__(self, engine: Engine, report: Callable[..., None]) -> None:
        self._engine, self._report = engine, report

    def begin_step(self) -> None:
        """Starts counting. It is called only for a step that is to be reported."""
        token_dispatcher = self._engine.token_dispatcher
        token_dispatcher.ep_group.traffic = DispatchTraffic(loads=[])
        token_dispatcher.comm_stream.exposed.start()
        self._began = time.monotonic()

    def end_step(self, step: int, audited: bool) -> None:
        """Logs the `routing` event. An audited step moved its tokens several times, so its traffic is left out."""
        seconds, engine = time.monotonic() - self._began, self._engine
        traffic = self._traffic(seconds) if engine.mesh.ep.size > 1 else {}
        if audited:
            traffic = {}
        self._report("routing", step=step, expert_load=engine.state.expert_load.long(), **traffic)

    def _traffic(self, seconds: float) -> dict[str, Any]:
        token_dispatcher, device = self._engine.token_dispatcher, self._engine.mesh.device
        ep_group, exposed = token_dispatcher.ep_group, token_dispatcher.comm_stream.exposed.stop()
        sent, ep_group.traffic = ep_group.traffic, DispatchTraffic()
        # The busiest rank is found call by call, since every rank waits for the busiest each time.
        busiest = int(ep_group.all_gather(torch.tensor([0, *(sent.loads or ())], device=device)).amax(0).sum())
        own = {
            "tokens": sent.tokens,
            "rows": sent.rows,
            "load": sum(sent.loads or ()),
            "busiest": busiest,
            "exposed": exposed,
            "in_node": sent.bytes_in_node,
            "between_nodes": sent.bytes_between_nodes,
        }
        table = torch.empty(dist.get_world_size(), len(own), dtype=torch.float64, device=device)
        all_gather_into(table.flatten(), table.new_tensor(list(own.values())), all_ranks())
        by_rank = dict(zip(own, table.cpu().T, strict=True))
        return {
            "dispatch": token_dispatcher.algorithm,
            "device_load": by_rank["load"].reshape(-1, ep_group.ep.size).sum(0).long(),
            "busiest": by_rank["busiest"].sum() / by_rank["load"].sum(),
            "rows_per_token": by_rank["rows"].sum() / by_rank["tokens"].sum(),
            "bytes_in_node": by_rank["in_node"].mean().long(),
            "bytes_between_nodes": by_rank["between_nodes"].mean().long(),
            "rail_bytes": by_rank["between_nodes"].reshape(-1, ep_group.node_ranks).mean(0).long(),
            "exposed_seconds": by_rank["exposed"].mean(),
            "seconds": seconds,
        }

"""What a rank pays in a step beyond its micro-batches: ZeRO's gathers and sums, the update, and trips to the host."""

from typing import NamedTuple

from phalanx.plan.time.compute import Setting
from phalanx.plan.time.kernels import kernels
from phalanx.plan.time.network import group
from phalanx.plan.time.stage_costs import RankCost
from phalanx.spec.layout.layout import Layout

UPDATE_PASSES = 6
"""Besides its state, an update reads and writes a weight and its gradient. The norm and the next gather read one."""
STEP_SUMS = 2
"""Small all-reduces over all ranks: the loss with the norm, and the votes to save or stop."""


class DataCosts(NamedTuple):
    """Seconds that no compute hides."""

    before: float
    """Gathers."""
    after: float
    """Gradient sums."""
    copies: float
    """Of those two, what stays on the device: FSDP's copies, which a lone data rank makes too."""
    optimizer: float
    offload: float
    tier: str
    sends: bool
    """Whether any other rank shares its parameters."""


def data_costs(setting: Setting, layout: Layout, rank: RankCost, rounds: int, routing_trips: int) -> DataCosts:
    hardware, trainer, constants, ranks = setting.hardware, setting.trainer, setting.constants, layout.ranks
    device = kernels(hardware, setting.workload.precision, setting.threads, constants)
    element, master = device.element, max(4, device.element)
    summed = 8 if setting.workload.exact else element if trainer.half_gradients else master
    in_stage = ranks // layout.pp

    gather = scatter = all_reduce = shard = 0.0
    tier, slowest = "node", 0.0
    for parameters, stride, shards in (
        (rank.dense_parameters, layout.tp, layout.dense_shards),
        (rank.expert_parameters, layout.ep, layout.expert_shards),
    ):
        if parameters:
            sharing = group(shards, stride, ranks, hardware, constants)
            copies = group(in_stage // (stride * shards), stride * shards, ranks, hardware, constants)
            # FSDP sends unit by unit, and flat buffers go in buckets of about that size.
            each = parameters / rank.units
            gather += rank.units * sharing.gather(each * element)
            scatter += (scattered := rank.units * sharing.gather(each * summed))
            all_reduce += (reduced := rank.units * copies.all_reduce(each * summed / shards))
            shard += parameters / shards
            if max(scattered, reduced) > slowest:
                tier, slowest = (sharing if scattered > reduced else copies).tier, max(scattered, reduced)

    # FSDP copies what it has gathered into place, and gradients into one buffer, on the compute stream.
    whole = rank.dense_parameters + rank.expert_parameters
    copy = device.passes(2 * whole) if trainer.sharding == "fsdp" else 0.0
    overlaps = trainer.overlaps_data and not hardware.on_cpu

    def exposed(seconds: float, beside: float) -> float:
        hidden = min(seconds * (1 - rank.edge), beside) if overlaps else 0.0
        return seconds - hidden * (1 - constants.overlap)

    gathers = sums = 1
    if layout.pp > 1:
        # PyTorch's pipelines sum a stage's gradients only after its last backward pass.
        before = exposed(gather, rank.forward)
        after = exposed(scatter + all_reduce, 0.0 if trainer.torch_pipelining else rank.backward)
    else:
        again = gather if layout.zero == 3 else 0.0
        if layout.zero == 3:
            gathers = 2 * rounds + routing_trips
        if layout.zero >= 2:
            sums = rounds
        before = exposed(gather, rank.forward) * (rounds + routing_trips if layout.zero == 3 else 1)
        after = (sums - 1) * exposed(again + scatter, rank.backward)
        after += exposed(again + scatter + all_reduce, rank.backward)
    copies_before = gathers * copy
    copies_after = (sums - 1) * shard * 3 * master / device.bandwidth + (copy if sums == 1 else 0.0)

    state_passes = 2 * setting.workload.optimizer_states
    optimizer = shard * master * (UPDATE_PASSES + state_passes) / device.bandwidth + rank.units * 8 * device.op_seconds
    if hardware.on_cpu:
        optimizer += STEP_SUMS * group(ranks, 1, ranks, hardware, constants).all_reduce(0)
    moved = 0.0
    if layout.offload and not hardware.on_cpu:
        if "parameters" in layout.offload:
            # The update then runs on the host, whose memory feeds each rank at about the speed of its link.
            moved += shard * master * (gathers + sums + UPDATE_PASSES + state_passes)
        else:
            if "optimizer" in layout.offload:
                moved += shard * master * state_passes
            if "gradients" in layout.offload:
                moved += shard * master * (sums + 1)
        moved += 2 * rounds * rank.saved_bytes * ("activations" in layout.offload)
    before, after = before + copies_before, after + copies_after
    return DataCosts(
        before, after, copies_before + copies_after, optimizer, moved / hardware.host_bandwidth, tier, slowest > 0
    )

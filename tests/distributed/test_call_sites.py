"""A hang report names the code that asked for a collective, and not the plumbing under it."""

from types import SimpleNamespace
from unittest.mock import Mock

import torch
import torch.distributed as dist
from support.ranks import run_ranks

from phalanx.distributed.collectives import all_gather_into, reduce_scatter_into
from phalanx.distributed.mesh import Axis, all_ranks
from phalanx.distributed.monitoring.flight_recorder import record_collectives
from phalanx.distributed.monitoring.step_timings import HostTimer, WaitTimingHook


def communicate(rank):
    recorder, cpu, timer = Mock(), torch.device("cpu"), HostTimer()
    record_collectives(recorder, cpu)
    timer.begin(0)
    WaitTimingHook(SimpleNamespace(device=cpu, tp=Axis(), cp=Axis(), ep=Axis(), pp=Axis()), timer).attach()
    own, whole = torch.ones(1), torch.ones(2)
    dist.all_reduce(own)
    all_gather_into(whole, own, all_ranks())
    reduce_scatter_into(own, whole, all_ranks())
    return [call.args[2].partition(":")[0] for call in recorder.issue.call_args_list]


def test_a_collective_is_recorded_with_its_callers_line():
    for sites in run_ranks(2, communicate):
        assert sites == ["communicate in distributed/test_call_sites.py"] * 5

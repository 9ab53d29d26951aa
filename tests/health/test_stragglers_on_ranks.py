"""The timers and the gather, on real ranks with the real engine."""

import time
from itertools import count

import torch
from support.engines import LR, batch_of, make_job, new_engine
from support.models import write_config
from support.ranks import run_ranks

from phalanx.distributed.monitoring.step_timings import DeviceTimer
from phalanx.runtime.process.rank import RankContext
from phalanx.train.hooks.stragglers import StragglerWatch

STEPS = 5


def _train_with_a_sleeper(rank, job):
    engine, events, windows = new_engine(job), [], []
    rank_context = RankContext(
        **{"rank": rank, "world_size": 4, "local_rank": rank, "local_world_size": 4, "node": "a"},
        device_type="cpu",
        threads=1,
        report=lambda event, **fields: events.append({"event": event, **fields}),
    )
    watch = StragglerWatch(engine, rank_context)
    if rank == 0:
        add = watch._detector.add
        watch._detector.add = lambda window, *steps: (windows.append(window), add(window, *steps))
    for step in range(1, STEPS + 1):
        watch.begin_step(0.0)
        began = time.monotonic()
        device_metrics = engine.gradients(batch_of(engine, step))
        if rank == 2 and step in (3, 5):
            # Longer than the pass itself, however loaded the machine is.
            time.sleep(2 * (time.monotonic() - began))
        engine.apply(device_metrics, LR)
        torch.distributed.barrier()
        watch.discard_step() if step == 4 else watch.end_step(step, 2)
    watch.finish(STEPS)
    return events, sum(windows[1:], windows[0]) if windows else None


def test_a_sleeping_rank_is_ranked_first_and_expert_rows_are_counted(tmp_path):
    job = make_job(write_config(tmp_path, "mixtral", router_aux_loss_coef=0), {"dp": 2, "pp": 2, "ep": 2})
    (events, window), *others = run_ranks(4, _train_with_a_sleeper, job)
    pace = events[-1]
    assert (pace["event"], pace["step"]) == ("pace", STEPS)
    assert (pace["suspects"][0]["rank"], pace["suspects"][0]["kind"]) == (2, "device")
    assert not any(events for events, _ in others)
    assert [axis for axis in ("dp", "tp", "cp", "ep", "pp", "all") if window[axis].all()] == ["dp", "ep", "pp", "all"]
    # Each timed step has eight sequences (three are padding) of 13 tokens that choose two experts.
    assert window["rows"].reshape(2, 2).sum(1).tolist() == [window.steps * 8 * 13 * 2] * 2


def test_the_device_timer_reads_the_steps_that_ended_from_events(monkeypatch):
    """Stands in for an accelerator on which one second passes between any two events."""
    clock = count(0, 1000)

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self, stream):
            self.at = next(clock)

        def elapsed_time(self, other):
            return other.at - self.at

    monkeypatch.setattr(torch.cpu, "Event", Event)
    timer = DeviceTimer(torch.device("cpu"))
    for counted, axis in [(False, "dp"), (True, "tp")]:
        timer.begin(0.25)
        timer.mark("compute")
        timer.mark(axis)
        if counted:
            timer.end(micro_batches=3)
        timer.end_step()
    assert timer.take() == {"steps": 1, "micro_batches": 3, "data": 0.25, "compute": 2.0, "tp": 1.0}

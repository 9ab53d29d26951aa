import pytest

from phalanx.plan.memory.estimate import estimate_memory
from phalanx.plan.memory.placement import paper_figures
from phalanx.plan.time.traffic import traffic
from phalanx.plan.workload import Trainer, Workload
from phalanx.spec.layout.layout import Layout
from phalanx.spec.model.parameters import parameter_count
from phalanx.spec.model.shape import ModelShape

SIZE = 70 * 10**9
SHAPE = ModelShape("llama", 32_000, 4096, 32, 32, 8, 128, 14_336)


@pytest.mark.parametrize("devices", [2, 8, 64])
def test_the_zero_papers_formulas_follow_from_the_placements(devices):
    part, ring = SIZE // devices, 2 * SIZE * (devices - 1) // devices
    assert [tuple(paper_figures(SIZE, devices, zero)) for zero in range(4)] == [
        (16 * SIZE, 2 * ring),
        (4 * SIZE + 12 * part, 2 * ring),
        (2 * SIZE + 14 * part, 2 * ring),
        (16 * part, 3 * ring),
    ]


def test_stage_3_on_eight_devices_takes_an_eighth_of_the_memory_and_half_as_much_traffic_again():
    plain, sharded = paper_figures(SIZE, 8, 0), paper_figures(SIZE, 8, 3)
    assert (plain.memory, sharded.memory) == (1120 * 10**9, 140 * 10**9)
    assert sharded.traffic == 1.5 * plain.traffic


def test_only_stages_2_and_3_pay_for_every_micro_batch():
    ratios = [paper_figures(SIZE, 8, zero, 5).traffic / paper_figures(SIZE, 8, zero).traffic for zero in range(4)]
    assert ratios == [1, 1, 3, 5]


@pytest.mark.parametrize("zero", range(4))
def test_a_plan_for_a_trainer_like_the_papers_gives_the_papers_figures(zero):
    trainer = Trainer("paper", sharding="flat", half_gradients=True)
    workload, layout = Workload(SHAPE, 4096, 8), Layout(dp=8, zero=zero)
    paper, planned = (
        paper_figures(parameter_count(SHAPE), 8, zero),
        estimate_memory(workload, layout, 1, trainer=trainer),
    )
    if zero < 3:
        assert planned.parameters + planned.gradients + planned.optimizer == paper.memory
    # Stage 3 gathers the embedding and the head once, not twice.
    assert traffic(workload, layout, 1, trainer).dp == pytest.approx(paper.traffic, rel=0.015 if zero == 3 else 0)

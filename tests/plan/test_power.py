import json
import math
from itertools import pairwise

import pytest
from support.command import write_tiny_run

from phalanx.errors import InputError
from phalanx.plan.cluster.power import Phase, PowerDraw, duty_cycle, step_phases, waveform
from phalanx.plan.output.page import render_page
from phalanx.plan.output.text import render_text
from phalanx.plan.request import make_request
from phalanx.plan.result import make_plans
from phalanx.tools.report.power import PowerMeter

SQUARE = [Phase(0.7, 1.0, 1.0), Phase(0.3, 0.2, 0.2)]


def power_of(records):
    meter = PowerMeter()
    for record in records:
        meter.add(record)
    return meter.power()


def test_a_square_wave_has_its_fourier_series():
    found = waveform(SQUARE)
    assert (found.peak_hz, found.high_watts - found.low_watts) == pytest.approx((1.0, 0.8))
    shares = [2 * (math.sin(math.pi * k * 0.7) / (math.pi * k)) ** 2 / (0.7 * 0.3) for k in range(1, 21)]
    assert (found.resonant_share, found.regulated_share) == pytest.approx((sum(shares[:3]), sum(shares)), rel=1e-3)


def test_a_least_power_narrows_the_range_and_costs_energy():
    floored = waveform(SQUARE, least_watts=0.9)
    assert floored.high_watts - floored.low_watts == pytest.approx(0.1)
    assert floored.mean_watts / waveform(SQUARE).mean_watts - 1 == pytest.approx(0.276, abs=5e-4)


def test_the_ramp_is_what_a_meter_reads_each_second():
    assert waveform([Phase(10, 0, 50), Phase(25, 50, 0)]).ramp == pytest.approx(5, rel=1e-2)
    assert waveform([Phase(10, 50, 50), Phase(10, 20, 20)]).ramp == pytest.approx(30, rel=1e-2)
    assert waveform([Phase(0.05, 50, 50), Phase(0.05, 20, 20)]).ramp == pytest.approx(0, abs=1e-6)
    assert waveform([Phase(3, 7, 7)]).peak_hz is None


@pytest.mark.parametrize("bubble", [0, 1, 9])
def test_a_step_uses_the_energy_of_its_work(bubble):
    parts = {"matmul": 3, "tp": 1, "dp": 2, "bubble": bubble}
    seconds = sum(parts.values())
    assert waveform(step_phases(PowerDraw(700, 100), seconds, parts)).mean_watts == pytest.approx(
        100 + 600 * 3 / seconds, 1e-3
    )


@pytest.mark.parametrize(("ranks", "node_ranks"), [(1, 1), (24, 8), (7, 3)])
def test_the_ranks_duties_add_up_to_the_ramp_on_every_node(ranks, node_ranks):
    duties = [[duty_cycle(level / 50, rank, ranks, node_ranks) for rank in range(ranks)] for level in range(-1, 52)]
    assert list(map(sum, duties)) == pytest.approx([0, *(ranks * level / 50 for level in range(51)), ranks])
    assert all(a <= b for before, after in pairwise(duties) for a, b in zip(before, after, strict=True))
    if ranks % node_ranks:
        return
    for each in duties:
        nodes = [sum(each[first : first + node_ranks]) for first in range(0, ranks, node_ranks)]
        assert max(nodes) - min(nodes) <= 1 + 1e-9


def test_a_plan_shows_the_swing_and_what_a_limit_costs(tmp_path):
    run_file = write_tiny_run(tmp_path)
    (tmp_path / "capped.yaml").write_text("{like: h100-sxm, watts: 500, idle_watts: 100}")
    settings = ["cluster.hardware=capped.yaml", "power.max_ramp=20"]
    found = make_plans(make_request(run_file, settings, {}))
    power = json.loads(json.dumps(found.to_json()))["plans"][0]["power"]
    assert (power["swing_watts"], power["ramp_seconds"]) == (800, 40)
    for text in (render_text(found, 400), render_page(found)):
        assert "40 s more for each restart" in text and "A crash still drops it all at once" in text
    overridden = make_plans(make_request(run_file, [*settings, "power.device_watts=300"], {}))
    assert overridden.to_json()["plans"][0]["power"]["swing_watts"] == 400
    assert make_plans(make_request(run_file, [], {})).to_json()["plans"][0]["power"] is None
    with pytest.raises(InputError, match=r"cluster\.hardware.*Did you mean h100-sxm"):
        make_request(run_file, ["cluster.hardware=h100sxm"], {})


def test_a_log_gives_measured_rated_or_unknown_power():
    def log(name, *readings):
        yield {"event": "start", "device_name": name, "workers": [{}] * 4}
        yield {"event": "telemetry", "watts": 300}  # While compiling.
        yield {"event": "step", "seconds": 2.0}
        yield from ({"event": "telemetry", "watts": watts} for watts in readings)
        yield {"event": "pace", "split": {"compute": [70, 80], "dp": [30, 20]}}
        yield {"event": "step", "seconds": 2.0}

    assert power_of(log(None, None))["basis"] == power_of([])["basis"] == "unknown"
    rated, measured = power_of(log("NVIDIA H100 80GB HBM3")), power_of(log(None, 2400, 900, 2400))
    assert (rated["basis"], rated["busy_watts"], rated["step"]["peak_hz"]) == ("rated", 2800, 0.5)
    assert (measured["basis"], measured["busy_watts"]) == ("measured", 2400)
    assert measured["step"]["mean_watts"] == pytest.approx(0.75 * 2400 + 0.25 * 360, rel=1e-3)

from phalanx.health.telemetry import TelemetryHistory


def test_a_dead_fan_is_flagged_while_the_others_make_up_for_it_and_cool_their_zones():
    def sample(failing, other, celsius):
        return {"fan1": {"rpm": failing}, "fan2": {"rpm": other}, "cpu": {"celsius": celsius}}

    history = TelemetryHistory()
    assert not any(history.note(sample(6000, 6000, 60), busy=True) for _ in range(10))
    found = [history.note(sample(0, 9000, 52), busy=True) for _ in range(30)][-1]
    assert [(each.part, each.kind) for each in found] == [("fan1", "thermal")]

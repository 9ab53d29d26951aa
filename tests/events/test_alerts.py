import pytest
from support.command import assert_all_end

from phalanx.events import alerts

INCIDENT = {"cause": "crash", "evidence": "a rank died", "action": "restarted the ranks"}


@pytest.mark.parametrize(("command", "warning"), [("exit 3", "status 3"), ("sleep 100 & echo $! > pid; wait", "timed")])
def test_a_command_that_fails_or_hangs_is_a_warning_and_leaves_nothing(command, warning, tmp_path, monkeypatch):
    monkeypatch.setattr(alerts, "ALERT_SECONDS", 0.5 if warning == "timed" else 30)
    monkeypatch.chdir(tmp_path)
    warnings = []
    hook = alerts.Alerts(command, tmp_path, warnings.append)
    hook.send(INCIDENT)
    hook.close()
    assert len(warnings) == 1 and warning in warnings[0]
    assert_all_end([int(pid) for file in tmp_path.glob("pid") for pid in file.read_text().split()])

import stat
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support.command import assert_all_end, write_tiny_run

from phalanx.errors import InputError
from phalanx.events import alerts
from phalanx.spec.config.load import load_run
from phalanx.spec.job import resolve_job, settings_of
from phalanx.train.launch import run_folder
from phalanx.train.launch.node import _shared_settings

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


class Refusing(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_error(403, f"Nothing at {self.path}")

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("false --token s3cret", "status 1"),
        ("hooks/services/s3cret", "status 127"),
        ("sleep 100 # s3cret", "timed out"),
        ("http://127.0.0.1:{port}/s3cret", "status 403"),
        ("http://127.0.0.1:{port}/s3cret and a space", "not a valid URL"),
        ("http://127.0.0.1:s3cret/", "not a valid URL"),
    ],
)
def test_a_failure_is_told_without_the_secret(target, reason, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(alerts, "ALERT_SECONDS", 0.2 if reason == "timed out" else 30)
    monkeypatch.setenv("no_proxy", "*")
    warnings = []
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hook = alerts.Alerts(target.format(port=server.server_port), tmp_path, warnings.append)
        hook.send(INCIDENT)
        hook.close()
        server.shutdown()
    said = capfd.readouterr().err
    assert reason in warnings[0] and "s3cret" not in warnings[0] + said
    assert ("not found" in said) == (reason == "status 127")


def test_only_a_private_file_holds_the_secret(tmp_path):
    run_file, hook = write_tiny_run(tmp_path), "notify --token s3cret"
    job, other = (resolve_job(load_run(run_file, [f"guard.on_incident={each}"])) for each in (hook, f"{hook}2"))
    assert "s3cret" not in repr((job, settings_of(job), _shared_settings(job, None)))
    assert _shared_settings(job, None) != _shared_settings(other, None)
    job.run.run_dir.mkdir()
    (saved := job.run.run_dir / run_folder.RESOLVED).touch(0o644)
    run_folder.save_settings(job)
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600 and load_run(saved).guard.on_incident == hook
    for mistyped in ('notify "Token: s3cret"', "s3cret: a: b"):
        with pytest.raises(InputError, match=r"guard\.on_incident") as refused:
            load_run(run_file, [f"guard.on_incident={mistyped}"])
        assert "s3cret" not in str(refused.value)

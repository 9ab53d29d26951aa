import json
import math
import shutil
import time

import numpy as np
import pytest
from support.command import phalanx, refusal

from benchmarks.report import made_up_records
from phalanx.storage.lock import claim_run_dir
from phalanx.tools.report import steps
from phalanx.tools.report.goodput import ledger_of
from phalanx.tools.report.history import RunHistory
from phalanx.tools.report.page import write_page
from phalanx.tools.report.status import status_of

MARKUP = '"><script>document.title = "taken"</script><img src=x>\x1b[2J'
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def write_log(folder, records):
    (folder / "events.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def bare_records():
    """The fewest fields that a log may have: thirty steps of a second, a save of two, a crash, and thirty more."""

    def taken(first, zero):
        for step in range(first, first + 30):
            time = zero + step + 2 * (first == 1 and step > 20)
            yield {"time": time, "event": "step", "step": step, "loss": 3, "tokens": 9 * step, "tokens_per_s": 9}
            if step == 20:
                yield {"time": time + 2, "event": "checkpoint", "step": 20, "path": "x"}

    start = {"event": "start", "layout": {}, "workers": [{"rank": 0, "node": MARKUP, "pid": 1}]}
    crash = {"time": 37, "event": "incident", "cause": "crash", "node": MARKUP, "evidence": MARKUP, "action": MARKUP}
    return [start | {"time": 0, "step": 0}, *taken(1, 0), crash, start | {"time": 40, "step": 20}, *taken(21, 20)]


def test_status_of_a_bare_log_with_garbled_lines(tmp_path):
    assert "events.jsonl" in refusal("status", tmp_path)
    lines = [json.dumps(record) for record in bare_records()]
    lines[9:9] = ["null", '{"event": "step", "step": "x", "time": []}', '{"event": [], "ti', ""]
    (tmp_path / "events.jsonl").write_text("\ufeff" + "\r\n".join(lines) + '\r\n{"time": 9')
    found = json.loads(phalanx("status", tmp_path, "--json").stdout)
    assert (found["step"], found["elapsed_seconds"], found["useful_seconds"], found["state"]) == (50, 70, 50, "dead")
    assert found["lost_seconds"] == {"detection": 5, "regrouping": 3, "redone": 10, "checkpoints": 2}
    assert "\x1b" not in phalanx("status", tmp_path, "--watch").stdout


def test_a_bare_log_that_ends_in_a_preemption_is_stopped_and_its_layout_is_not_guessed(tmp_path):
    first, *rest = bare_records()
    write_log(
        tmp_path, [first | {"layout": {"tp": 2}}, *rest[:9], {"time": 9, "event": "incident", "cause": "preempted"}]
    )
    assert write_page(tmp_path)["state"] == "stopped"
    assert "1 rank · tp=2<" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_lock_tells_a_live_run_and_only_new_lines_are_read(tmp_path):
    write_log(tmp_path, bare_records())
    history, log = RunHistory(tmp_path), tmp_path / "events.jsonl"
    with claim_run_dir(tmp_path, shared=True):
        assert status_of(history)["state"] == "running"
    assert status_of(history)["state"] == "dead"
    log.write_text(log.read_text().replace('"crash"', '"spike"') + '{"time": 71, "event": "do')
    history.catch_up()
    log.write_text(log.read_text() + 'ne", "step": 50}\n')
    history.catch_up()
    found = status_of(history)
    assert (found["state"], [each["cause"] for each in found["incidents"]]) == ("finished", ["crash"])


@pytest.mark.parametrize("error", [86400 * 365.0, 86400 * 365.0 * 500, -1e9])
@pytest.mark.parametrize("wrong", [slice(0, 1), slice(9, 10), slice(21, 22), slice(40, 50), slice(-1, None)], ids=str)
def test_wrong_times_do_not_spoil_the_ledger(tmp_path, wrong, error):
    began = time.time() - 100
    records = [record | {"time": began + record["time"]} for record in bare_records()]
    right = ledger_of(records)
    if wrong.start == 0 and error < 0:  # A first time that is too early cannot be told from a real wait.
        error = -error
    for record in records[wrong]:
        record["time"] += error
    write_log(tmp_path, records[:10])
    watched = RunHistory(tmp_path)
    write_log(tmp_path, records)
    watched.catch_up()
    for ledger in (ledger_of(records), RunHistory(tmp_path).goodput.ledger(), watched.goodput.ledger()):
        assert (ledger.elapsed, ledger.useful) == pytest.approx((right.elapsed, right.useful), abs=2.1)
        assert [(each.time, each.steps_redone) for each in ledger.restarts] == [(pytest.approx(began + 40, abs=2), 10)]
    assert status_of(watched)["quiet_seconds"] >= 29


def test_steps_as_rows_agree_with_the_records_in_chunks_of_any_size(tmp_path, monkeypatch):
    records = list(made_up_records(2000, 5, ranks=128))
    records[700] |= {"loss": "high", "seconds": [1]}
    write_log(tmp_path, records)
    log = tmp_path / "events.jsonl"
    log.write_bytes(log.read_bytes().replace(b"\n", b"\r\n\r\n", 900))
    quick = RunHistory(tmp_path)
    monkeypatch.setattr(steps, "CHUNK_BYTES", 5000)
    losses = [record["loss"] for record in records if record["event"] == "step"]
    expected = [math.nan if loss == "high" else loss for loss in losses]
    np.testing.assert_array_equal(quick.steps()[0][:, steps.LOSS], expected)
    assert quick.steps()[0].tobytes() == RunHistory(tmp_path).steps()[0].tobytes()
    assert quick.steps()[0][quick.steps()[1], steps.STEP].tolist() == list(range(1, 2001))
    assert quick.goodput.ledger().lost == pytest.approx(ledger_of(records).lost)


def test_a_page_comes_from_wrong_types_and_from_very_many_incidents(tmp_path):
    records = list(made_up_records(70, 1, ranks=128))
    write_log(tmp_path, [{key: own if key == "event" else [{}] for key, own in each.items()} for each in records])
    assert write_page(tmp_path)["elapsed_seconds"] == 0
    incident = {"event": "incident", "cause": "spike", "evidence": "<" * 2000}
    write_log(tmp_path, records + [incident | {"time": 2e9 + index} for index in range(3000)])
    assert len(write_page(tmp_path)["incidents"]) == 3001
    assert (tmp_path / "report.html").stat().st_size < 2e6


def test_the_page_in_a_browser(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    records = list(made_up_records(4000, 2, ranks=128))
    records[-1:] = [each | {"step": 4000} for each in bare_records() if each["event"] == "incident"]
    next(each for each in records if each["event"] == "step" and each["step"] == 3001)["loss"] = 1e4
    write_log(tmp_path, records)
    write_page(tmp_path)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)
        page, asked = browser.new_page(viewport={"width": 390, "height": 800}), []
        page.on("request", lambda request: asked.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert len(asked) == 1 and page.locator("script, img").count() == 0
        assert "<script>document.title" in page.inner_text("#incident-3")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        points = page.get_attribute("#loss path.line", "d")[1:-2].split("L")
        assert min((int(y), round(float(x))) for x, y in map(str.split, points))[1] in (749, 750)
        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
        page.emulate_media(color_scheme="dark")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light

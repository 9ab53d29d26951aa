import json
import os
import resource
import signal
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

from phalanx.errors import InputError
from phalanx.events.log import EventLog, fence_previous_writer
from phalanx.events.reader import LogReader, read_events
from phalanx.events.surviving import surviving_steps


def strict_lines(folder):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in (folder / "events.jsonl").read_text().splitlines()]


def test_records_are_strict_json_and_readable_before_the_log_closes(tmp_path):
    with closing(EventLog(tmp_path)) as log:
        log.write("step", loss=float("nan"), norms=[np.float32("inf"), np.int64(3)], path=Path("a"), text="é\n\u2028")
        [record] = strict_lines(tmp_path)
    assert record.pop("time") > 1e9
    assert record == {"event": "step", "loss": None, "norms": [None, 3], "path": "a", "text": "é\n\u2028", "version": 1}


def test_a_log_cut_at_any_byte_is_read_and_mended(tmp_path):
    with closing(EventLog(tmp_path)) as log:
        log.write("step", step=1)
        log.write("step", step=2)
    whole = log.path.read_bytes()
    for size in range(len(whole) + 1):
        log.path.write_bytes(whole[:size])
        kept = [1, 2][: whole[:size].count(b"}")]
        assert [record["step"] for record in read_events(tmp_path)] == kept
        with closing(EventLog(tmp_path)) as log:
            log.write("step", step=9)
        assert [record["step"] for record in strict_lines(tmp_path)] == [*kept, 9]


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    text = '{"time": 1, "event": "start", "version": 2}\n{"time'
    (tmp_path / "events.jsonl").write_text(text)
    with pytest.raises(InputError, match="version 2"):
        list(read_events(tmp_path))
    with pytest.raises(InputError, match="version 2"):
        EventLog(tmp_path)
    assert (tmp_path / "events.jsonl").read_text() == text


def test_a_path_that_is_not_utf8_reads_back_as_it_was_written(tmp_path):
    fields = {
        "settings": {"paths": [os.fsdecode(b"/runs/\xff\\\x80 caf\xc3\xa9")]},
        "text": "\\udcff \U0001f4ff \U0001f480",
    }
    with closing(EventLog(tmp_path)) as log:
        written = log.write("start", **fields)
    assert list(read_events(str(tmp_path))) == [written] and written.items() >= fields.items()


def test_a_growing_log_gives_each_record_once_wherever_it_is_cut(tmp_path):
    whole = b'\xef\xbb\xbf{"event": "start"}\r\n\n[1]\n{"event": "step", "in": {"event": "x"}}\n{"event": "done"}\n'
    for size in range(len(whole)):
        reader = LogReader(tmp_path)
        reader.path.write_bytes(whole[:size])
        seen = list(reader.new_records())
        reader.path.write_bytes(whole)
        assert [record["event"] for record in [*seen, *reader.new_records()]] == ["start", "step", "done"]


def test_chunks_of_any_size_hold_each_record_once(tmp_path):
    whole = b'{"event": "start"}\n\n{"event": "step"}\r\n{"event": "done"}\n'
    (tmp_path / "events.jsonl").write_bytes(whole + b'{"event": "to')
    for size in range(1, len(whole) + 20):
        chunks = LogReader(tmp_path).split(size)
        assert [record["event"] for chunk in chunks for record in chunk.new_records()] == ["start", "step", "done"]
        assert chunks[-1].offset == len(whole)


def test_only_what_led_to_the_present_survives():
    story = [("start", 0), ("step", 1), ("eval", 1), ("step", 2), ("eval", 2), ("step", 3), ("rollback", 1)]
    story += [("step", 2), ("step", 3), ("step", 4), ("start", 3), ("step", 4), ("step", 5), ("step", 4)]
    records = [{"event": event, "step": step, "place": place} for place, (event, step) in enumerate(story)]
    found = {step: (record["place"], start["place"]) for step, (record, start) in surviving_steps(records).items()}
    assert found == {1: (1, 0), 2: (7, 0), 3: (8, 0), 4: (13, 10)}
    assert list(surviving_steps(records, event="eval")) == [1] and not surviving_steps(records, 6, 9)


@contextmanager
def files_limited_to(size):
    """The kernel then cuts writes short and refuses the next, as it does on a full disk."""
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_events_outlast_a_disk_that_takes_no_more(tmp_path):
    warnings = []
    with closing(EventLog(tmp_path, warnings.append)) as log:
        log.write("step", step=1)
        with files_limited_to(log.path.stat().st_size + 20):
            log.write("step", step=2)
            log.write("step", step=3)
        assert [record["step"] for record in strict_lines(tmp_path)] == [1]
        log.write("step", step=4)
    assert [record.get("step") or record["cause"] for record in strict_lines(tmp_path)] == [1, 2, "storage", 3, 4]
    assert len(warnings) == 1


def test_a_log_that_was_deleted_under_its_writer_is_whole_again_at_the_end(tmp_path):
    log = EventLog(tmp_path)
    log.write("step", step=1)
    log.path.unlink()
    log.write("step", step=2)
    log.close()
    assert [record["step"] for record in read_events(tmp_path)] == [1, 2]


def test_a_new_writer_clears_the_copy_that_a_killed_one_left(tmp_path):
    (tmp_path / "events.jsonl").write_text("{}\n")
    (tmp_path / ".events.jsonl.0123abcd.partial").write_text("{")
    fence_previous_writer(tmp_path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("events.jsonl", "{}\n")]

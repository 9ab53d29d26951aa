import errno
import io
import os
from contextlib import closing

import pytest
from support.command import write_tiny_run

from phalanx.cli.progress import Display
from phalanx.errors import InputError
from phalanx.events.log import EventLog
from phalanx.runtime.process.devices import Devices
from phalanx.runtime.process.signals import StopRequest
from phalanx.spec.config.load import load_run
from phalanx.train.launch.preflight import planned_job
from phalanx.train.launch.session import Session


@pytest.fixture
def session(tmp_path):
    job = planned_job(load_run(write_tiny_run(tmp_path), []), Devices("cpu"), None, None)
    session = Session(Display(io.StringIO()))
    with session:
        session.claim(job, StopRequest(), shared=True)
        yield session


def test_taking_over_needs_no_room_on_the_disk(session, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with session.writing():
        monkeypatch.setattr(os, "mkdir", full)
    with pytest.raises(InputError, match="No space"), session.writing():
        pass
    with session.writing(last_writer_may_live=True, taking_over=True) as event_writer:
        assert event_writer is session


def test_a_node_that_missed_the_end_reads_it_from_the_log(session):
    with closing(EventLog(session.job.run.run_dir)) as log:
        log.write("done", step=60)
    session.catch_up()
    assert "at step 60" in session.closing_words("finished")

import errno
import io
import json
import os
from contextlib import closing

import pytest
from support.command import TINY_MODEL, write_tiny_run

from phalanx.errors import InputError
from phalanx.events.display import Display
from phalanx.events.log import EventLog
from phalanx.runtime.process.devices import Devices
from phalanx.runtime.process.signals import StopRequest
from phalanx.spec.config.load import load_run
from phalanx.spec.job import settings_of
from phalanx.train.launch.planning import job_with_choice, layout_choice, planned_job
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


def test_a_node_that_takes_the_leaders_layout_resolves_the_job_as_the_leader_did(tmp_path):
    run_file = write_tiny_run(tmp_path)
    experts = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
    (tmp_path / "model.json").write_text(json.dumps(TINY_MODEL | experts))
    own = planned_job(load_run(run_file), Devices("cpu"), 2, 2)
    leaders = planned_job(load_run(run_file, ["layout.ep=2", "train.micro_batch=1"]), Devices("cpu"), 2, 2)
    agreed = job_with_choice(own.run, layout_choice(leaders), 2, 2, own.model)
    assert settings_of(agreed) == settings_of(leaders) and (own.node_ranks, agreed.node_ranks) == (1, 2)


def test_a_node_that_missed_the_end_reads_it_from_the_log(session):
    with closing(EventLog(session.job.run.run_dir)) as log:
        log.write("done", step=60)
    session.summarise_log()
    assert session.summary["step"] == 60

"""Drives the installed `phalanx` command, as a user would."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from phalanx.events.reader import read_events

PHALANX = str(Path(sys.executable).with_name("phalanx"))
TIMEOUT = 240

TINY_MODEL = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
TINY_RUN = """\
run_dir: run
model: {source: model.json}
data: {train: corpus.txt, tokenizer: bytes, seq_len: 16}
train: {steps: 60, global_batch: 6, precision: fp32, compile: false, device: cpu, sample_tokens: 0}
optimizer: {lr: 3e-3, warmup_steps: 2}
layout: {dp: 2}
checkpoint: {every: 10}
"""


def write_tiny_run(folder):
    """Returns the run file. The run's folder is `folder / "run"`."""
    (folder / "model.json").write_text(json.dumps(TINY_MODEL))
    (folder / "corpus.txt").write_bytes(Path(subprocess.__file__).read_bytes())
    (folder / "run.yaml").write_text(TINY_RUN)
    return folder / "run.yaml"


def phalanx(*words, status=0, **options):
    """Runs the command to its end and checks its exit status."""
    ended = subprocess.run([PHALANX, *map(str, words)], capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert ended.returncode == status, ended.stdout + ended.stderr
    return ended


def refusal(*words, **options):
    """Returns the one message with which the command refuses bad input."""
    message = phalanx(*words, status=2, **options).stderr
    assert message.startswith("error: ") and message.count("error: ") == 1 and "Traceback" not in message, message
    return message


class Running:
    """A command in a process group of its own, with both its streams in one file."""

    def __init__(self, process, output):
        self.process, self.pid, self._output = process, process.pid, output

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for process in [*psutil.Process(self.pid).children(recursive=True), self.process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()

    def output(self):
        return Path(self._output.name).read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not (value := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.output()
            time.sleep(0.01)
        return value

    def family(self):
        return [child.pid for child in psutil.Process(self.pid).children(recursive=True)]

    def ends_with(self, status):
        assert self.process.wait(TIMEOUT) == status, self.output()
        return self.output()


@contextmanager
def running(*words, program=(PHALANX,), environment=None):
    with tempfile.NamedTemporaryFile() as output:
        command = list(map(str, [*program, *words]))
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
        with Running(process, output) as job:
            yield job


def events(run_dir, name):
    return [record for record in read_events(run_dir) if record["event"] == name]


def assert_all_end(pids):
    deadline = time.monotonic() + 30
    while alive := [pid for pid in pids if _lives(pid)]:
        assert time.monotonic() < deadline, f"processes {alive} were left behind"
        time.sleep(0.01)


def _lives(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

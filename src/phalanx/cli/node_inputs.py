"""A node's data and tokenizer: opened once for the whole job, and handed to every generation of its ranks.

So a restart looks at no glob, tokenizer or model folder, and what happens to those meanwhile changes nothing.
"""

import threading
import time

from phalanx.data import Corpus, open_corpus
from phalanx.data.contents import contents_of
from phalanx.data.files import Unavailable
from phalanx.errors import InputError
from phalanx.fleet.protocol import Inputs
from phalanx.health.patience import STORAGE_SECONDS
from phalanx.spec.job import Job

TRIES, RETRY_SECONDS = 10, 0.5
"""Few, since a job's first start waits for the verdict on each of its nodes."""


class NodeInputs:
    def __init__(self, job: Job, node: str) -> None:
        self._job, self._node = job, node
        self.corpus: Corpus | None = None
        self._verdict: Inputs | None = None
        self._moved_at: float | None = None

    def adopt(self, corpus: Corpus) -> None:
        self.corpus, self._verdict = corpus, Inputs(contents_of(self._job, corpus))

    def verdict(self, files: dict[str, list[str]] | None) -> Inputs | None:
        """None until it is known. The first call with the job's list of `files` begins to open those."""
        if self._verdict is None and self._moved_at is None and files:
            self._note_progress()
            threading.Thread(target=self._join, args=(files,), name="inputs", daemon=True).start()
        if self._verdict is None and self._moved_at and time.monotonic() - self._moved_at > STORAGE_SECONDS:
            return Inputs(refusal=f"Node {self._node} has been opening the job's data for two hours. Check its mounts.")
        return self._verdict

    def _join(self, files: dict[str, list[str]]) -> None:
        for tries_left in reversed(range(TRIES)):
            try:
                self.adopt(open_corpus(self._job, self._note_progress, files))
                return
            except InputError as error:
                if not (tries_left and isinstance(error, Unavailable)):
                    self._verdict = Inputs(refusal=f"Node {self._node} cannot read the job's data: {error}")
                    return
            time.sleep(RETRY_SECONDS)

    def _note_progress(self, *_: int) -> None:
        self._moved_at = time.monotonic()

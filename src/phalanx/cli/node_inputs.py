"""A node's data and tokenizer: opened once for the whole job, and handed to every generation of its ranks.

So a restart looks at no glob, tokenizer or model folder, and what happens to those meanwhile changes nothing.
"""

import threading
import time
from contextlib import suppress
from typing import Any

from phalanx.data import Corpus, open_corpus
from phalanx.data.contents import contents_of, other_contents
from phalanx.data.files import Unavailable
from phalanx.errors import InputError
from phalanx.fleet.protocol import Inputs
from phalanx.health.patience import STORAGE_SECONDS
from phalanx.spec.job import Job
from phalanx.store.format import checksum, compact

TRIES, RETRY_SECONDS = 10, 0.5
"""Few, since a job's first start waits for the verdict on each of its nodes."""


class NodeInputs:
    def __init__(self, job: Job, node: str) -> None:
        self._job, self._node = job, node
        self.corpus: Corpus | None = None
        self.terms: dict[str, Any] | None = None
        """What this node asks of those that join, whenever it is the coordinator."""
        self._verdict: Inputs | None = None
        self._moved_at: float | None = None

    def adopt(self, corpus: Corpus) -> None:
        """On the node that has checked the run's input."""
        self._admit(corpus, {"node": self._node, "files": corpus.files, "contents": contents_of(self._job, corpus)})

    def verdict(self, terms: dict[str, Any] | None) -> Inputs | None:
        """None until it is known. The first call with a coordinator's `terms` begins to open their files."""
        if self._verdict is None and self._moved_at is None and terms:
            self._note_progress()
            threading.Thread(target=self._join, args=(terms,), name="inputs", daemon=True).start()
        if self._verdict is None and self._moved_at and time.monotonic() - self._moved_at > STORAGE_SECONDS:
            return Inputs(refusal=f"Node {self._node} has been opening the job's data for two hours. Check its mounts.")
        return self._verdict

    def _join(self, terms: dict[str, Any]) -> None:
        try:
            corpus, contents = self._open_patiently(terms["files"])
        except InputError as error:
            self._verdict = Inputs(refusal=f"Node {self._node} cannot read the job's data: {error}")
            return
        if refusal := other_contents(self._node, contents, terms["node"], terms["contents"]):
            self._verdict = Inputs(refusal=refusal)
        else:
            self._admit(corpus, terms)

    def _open_patiently(self, files: dict[str, list[str]]) -> tuple[Corpus, dict[str, str]]:
        for _ in range(TRIES - 1):
            with suppress(Unavailable):
                return self._open(files)
            time.sleep(RETRY_SECONDS)
        return self._open(files)

    def _open(self, files: dict[str, list[str]]) -> tuple[Corpus, dict[str, str]]:
        corpus = open_corpus(self._job, self._note_progress, files)
        return corpus, contents_of(self._job, corpus)

    def _admit(self, corpus: Corpus, terms: dict[str, Any]) -> None:
        self.corpus, self.terms = corpus, terms
        self._verdict = Inputs(digest=checksum(compact(terms["contents"])))

    def _note_progress(self, *_: int) -> None:
        self._moved_at = time.monotonic()

"""What the nodes of one job compare, so that all train on the same tokens whatever their paths hold."""

import json

from xxhash import xxh3_64_hexdigest

from phalanx.data.corpus import Corpus
from phalanx.spec.job import Job


def contents_of(job: Job, corpus: Corpus) -> dict[str, str]:
    """A digest for each setting that names files. Causes come before their effects."""
    contents = {
        "model.source": job.model.config,
        "data.tokenizer": corpus.tokenizer and corpus.tokenizer.fingerprint,
        "data.train": [corpus.train.sizes, corpus.train.digests()],
        "data.validation": corpus.validation and [corpus.validation.sizes, corpus.validation.digests()],
    }
    return {key: xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode()) for key, value in contents.items()}

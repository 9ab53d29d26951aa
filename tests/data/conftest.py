import json
import struct

import numpy as np
import pytest
import tokenizers
from support.metadata import metadata

from phalanx.checkpoint.directory import Checkpoint
from phalanx.checkpoint.format import MANIFEST, Manifest
from phalanx.checkpoint.resume import saved_position
from phalanx.data.corpus import open_corpus
from phalanx.spec.config.load import load_run
from phalanx.spec.job import resolve_job


@pytest.fixture
def job(tmp_path):
    def make(train, *, vocab=60_000, eos=None, seed=0, batch=1, folder=tmp_path, **data):
        model = {"model_type": "llama", "vocab_size": vocab, "hidden_size": 16, "intermediate_size": 16}
        model |= {"num_hidden_layers": 1, "num_attention_heads": 2, "eos_token_id": eos}
        (folder / "model.json").write_text(json.dumps(model))
        run = {"seed": seed, "model": {"source": "model.json"}, "train": {"steps": 1, "global_batch": batch}}
        (folder / "run.yaml").write_text(json.dumps(run | {"data": {"train": train, "seq_len": 4, **data}}))
        return resolve_job(load_run(folder / "run.yaml"))

    return make


@pytest.fixture
def corpus(job):

    def open_for(*args, **settings):
        opened = job(*args, **settings)
        return open_corpus(opened, saved_position(opened.run.run_dir))

    return open_for


@pytest.fixture
def save_position(tmp_path):
    """Gives the run a checkpoint that holds a data position and no tensors."""

    def save(position):
        folder = Checkpoint.expected(tmp_path / "runs/run", 1).path
        folder.mkdir(parents=True, exist_ok=True)
        manifest = Manifest(step=1, meta=metadata(data=position).to_json(), ranks={}, groups=[])
        (folder / MANIFEST).write_bytes(manifest.sealed())

    return save


@pytest.fixture
def held_out(corpus, megatron, tmp_path):
    """A source as validation data, which is read in order, beside training data of its own."""
    megatron(".other", [[range(9)], [range(9, 20)]])
    return lambda name, **settings: corpus(str(tmp_path / ".other"), validation=name, **settings).validation


@pytest.fixture
def megatron(tmp_path):
    """Writes documents, each a list of sequences, from the format's description and with none of our code."""

    def write(name, documents, dtype="<u2", code=8):
        sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
        lengths = np.array([len(sequence) for sequence in sequences], "<i4")
        offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
        boundaries = np.cumsum([0, *map(len, documents)], dtype="<i8")
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(boundaries))
        (tmp_path / f"{name}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + boundaries.tobytes())
        np.concatenate(sequences).astype(dtype).tofile(tmp_path / f"{name}.bin")

    return write


@pytest.fixture
def words(tmp_path):
    """A folder with a tokenizer whose word `wN` is token N, saved with truncation and padding on."""
    vocab = {"</s>": 0} | {f"w{number}": number for number in range(1, 70_001)}
    pipeline = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, unk_token="w1"))
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    pipeline.enable_truncation(2)
    pipeline.enable_padding(length=9)
    folder = tmp_path / "words"
    folder.mkdir()
    pipeline.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}}')
    return folder

"""What a first start settles about the model, and that later starts keep it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support.command import TINY_MODEL, events, write_tiny_run
from support.exports import export
from support.oracle import save_random_model
from support.warm import phalanx
from transformers import AutoTokenizer, GenerationConfig

from phalanx.checkpoint.hf.model_record import FILE_NAME, read_model_record
from phalanx.data.tokenizer import load_tokenizer
from phalanx.distributed.shards import TensorShard
from phalanx.errors import InputError
from phalanx.model.initialize import initialise
from phalanx.spec.config.load import load_run
from phalanx.spec.hf.weights import EMBEDDING
from phalanx.spec.job import resolve_job
from phalanx.train.launch.first_start import record_model, refuse_unstated_init

SHORT = ("model.source=source", "train.steps=2", "layout.dp=1")
PAD = 200


def write_source(folder, **keys):
    """Returns the run file."""
    (folder / "source").mkdir()
    (folder / "source" / "config.json").write_text(json.dumps(TINY_MODEL | keys))
    return write_tiny_run(folder)


def job_of(run_file, *overrides):
    job = resolve_job(load_run(run_file, [*SHORT, *overrides]))
    job.run.run_dir.mkdir(exist_ok=True)
    return job


def test_weights_need_a_choice_once_and_an_export_outlives_its_source(tmp_path):
    run_file, source, run = write_source(tmp_path), tmp_path / "source", tmp_path / "run"
    load_tokenizer("bytes").save(save_random_model(source))
    (source / "generation_config.json").write_text('\ufeff{"eos_token_id": [2, 8]}\r\n')
    (source / "chat_template.jinja").write_text("plain")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tools.jinja").write_text("with tools")
    words = run_file, *SHORT, "data.tokenizer=null"
    for command in ("train", "sbatch"):
        message = phalanx(command, *words, status=2).stderr
        assert "model.init=pretrained" in message and "model.init=random" in message and not run.exists()

    phalanx("train", *words, "model.init=pretrained")
    (source / "generation_config.json").write_text('{"eos_token_id": [2, 9]}')
    shutil.rmtree(source / "additional_chat_templates")
    phalanx("train", *words, "train.steps=3")
    assert load_run(run / "resolved.yaml").model.init == "pretrained"
    shutil.rmtree(source)
    assert export(run, tmp_path / "out")["warnings"] == []
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [2, 9]
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == {"default": "plain", "tools": "with tools"}


@pytest.mark.parametrize("file", ["model.safetensors", "model-1-of-2.safetensors", "pytorch_model.bin", "q4.gguf"])
def test_only_a_first_start_from_a_folder_with_weights_is_refused(tmp_path, file):
    run_file = write_source(tmp_path)

    def start(*overrides):
        job = job_of(run_file, *overrides)
        refuse_unstated_init(job.run, job.model)
        return record_model(job, load_tokenizer("bytes"))

    assert start() == []
    (tmp_path / "source" / file).touch()
    assert start("model.init=random") == []
    assert "not from those beside it" in start("model.source=source/config.json")[0]
    settings = tmp_path / "run" / "resolved.yaml"
    settings.write_text("model: {source: /another, init: random}")
    with pytest.raises(InputError, match="holds weights"):
        start()
    settings.write_text(f"model: {{source: {tmp_path / 'source'}, init: random}}")  # It died before it had saved.
    assert start() == []


@pytest.mark.parametrize(("tied", "layout"), [(False, ["layout.tp=2", "layout.dp=2", "layout.zero=3"]), (True, [])])
def test_the_padding_row_starts_at_zero_and_only_a_tied_head_trains_it(tmp_path, tied, layout):
    run_file, run = write_source(tmp_path, pad_token_id=PAD, tie_word_embeddings=tied), tmp_path / "run"
    (tmp_path / "corpus.txt").write_text("aȀ b" * 500)  # Its second byte is the padding token.
    phalanx("train", run_file, *SHORT, *layout, "optimizer.lr=1e-6", "optimizer.min_lr=1e-6")
    export(run, tmp_path / "out")
    largest = load_file(tmp_path / "out" / "model.safetensors")[EMBEDDING].abs().amax(1)
    assert (largest < 1e-4).nonzero().tolist() == [[PAD]] and bool(largest[PAD]) == tied
    assert not [notice for notice in events(run, "notice") if "pad_token_id" in notice["text"]]


def test_every_box_of_the_embedding_has_its_part_of_the_zero_row(tmp_path):
    shape = job_of(write_source(tmp_path)).shape
    expected = TensorShard(EMBEDDING, (256, 32), (0, 0), torch.empty(256, 32))
    initialise(shape, 0, [expected])
    expected.data[PAD] = 0
    for top, bottom in [(0, PAD), (PAD, PAD + 1), (PAD + 1, 256), (150, 250)]:
        tensor_shard = TensorShard(EMBEDDING, (256, 32), (top, 5), torch.empty(bottom - top, 9))
        initialise(shape, 0, [tensor_shard], PAD)
        assert torch.equal(tensor_shard.data, expected.data[tensor_shard.box])


def test_the_row_stays_random_for_a_token_of_the_data_and_for_a_run_that_began_so(tmp_path):
    run_file, run = write_source(tmp_path, pad_token_id=2), tmp_path / "run"
    assert "overflow" in record_model(job_of(run_file), None)[0]  # A llama's token files end documents with 2.
    assert read_model_record(run).zero_row is None
    assert record_model(job_of(run_file), load_tokenizer("bytes")) == []
    assert read_model_record(run).zero_row == 2

    (run / FILE_NAME).unlink()
    (run / "resolved.yaml").touch()
    record_model(job_of(run_file), load_tokenizer("bytes"))
    assert read_model_record(run) is None


def test_what_an_export_would_get_wrong_is_told_at_the_start(tmp_path):
    run_file = write_source(tmp_path, model_type="qwen2")
    load_tokenizer("bytes").save(tmp_path / "run" / "tokenizer")
    assert "AutoTokenizer" in record_model(job_of(run_file), load_tokenizer("bytes"))[0]
    for text, message in [("{", "not valid JSON"), ('{"eos_token_id": "</s>"}', "must be a token's number")]:
        (tmp_path / "source" / "generation_config.json").write_text(text)
        with pytest.raises(InputError, match=rf"generation_config\.json.*{message}"):
            record_model(job_of(run_file), None)

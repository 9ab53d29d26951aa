"""A resume with other settings or data: it says so, keeps the work before it, and bends no schedule."""

import json
import math
import shutil
from itertools import pairwise

import pytest
from support.command import events, write_tiny_run
from support.training import train
from support.warm import phalanx

from phalanx.checkpoint.directory import list_checkpoints
from phalanx.checkpoint.format import MANIFEST
from phalanx.checkpoint.rollbacks import read_rollbacks
from phalanx.data.tokenizer import ByteTokenizer

STEADY = "layout.dp=1", "optimizer.schedule=constant", "optimizer.lr=1e-2"
SHORT_ROLLBACK = "guard.rollback_steps=8", "guard.skip_batches=12", "checkpoint={every: 4, keep: 1}"


def saved_steps(folder):
    return {checkpoint.step for checkpoint in list_checkpoints(folder / "run")}


def skipped_tokens(folder):
    return sum(entry.skip_to - entry.skip_from for entry in read_rollbacks(folder / "run"))


def rates(*runs):
    return {record["tokens"]: record["lr"] for run in runs for record in run.of("step")}


def as_the_first_release_saved_it(run_dir):
    for checkpoint in list_checkpoints(run_dir):
        del checkpoint.manifest.meta["history"]
        (checkpoint.path / MANIFEST).write_bytes(checkpoint.manifest.sealed())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(folder, *STEADY, *SHORT_ROLLBACK, "train.steps=40")
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.mark.parametrize("mistake", ["optimizer.weight_decay=1000", "optimizer.lr=3", "optimizer.lr=1e30"])
def test_settings_that_ruin_the_model_are_named_and_cost_neither_work_nor_data(mistake, folder, finished, tmp_path):
    settings = *STEADY, *SHORT_ROLLBACK, "train.steps=60"
    ruined = train(folder, *settings, mistake)
    assert ruined.error[0] == "RunError" and f"{mistake.partition('=')[0]} was " in ruined.error[1]
    assert [(each["step"], each["cause"]) for each in ruined.of("rollback")] == [(40, "settings")]
    assert skipped_tokens(folder) == 0 and max(saved_steps(folder)) == 40
    assert train(folder, *settings).same_bits(train(shutil.copytree(finished, tmp_path / "untouched"), *settings))


def test_bad_data_after_a_change_is_still_skipped_and_the_rollback_stops_at_the_change(folder):
    poison = [{"kind": "bad_batch", "step": 43, "steps": 4}]
    healed = train(folder, *STEADY, *SHORT_ROLLBACK, "train.steps=72", "optimizer.weight_decay=0.2", faults=poison)
    assert not healed.error and [(each["step"], each["cause"]) for each in healed.of("rollback")] == [(40, "spike")]
    assert skipped_tokens(folder) == 12 * 96
    train(folder, *STEADY, *SHORT_ROLLBACK, "train.steps=100", "optimizer.weight_decay=0.2")
    assert {40, 72, 100} <= saved_steps(folder) and len(saved_steps(folder)) <= 5


def test_a_spike_that_no_skipping_heals_gives_its_data_back(folder):
    everywhere = [{"kind": "bad_batch", "step": 42, "steps": 500}]
    ended = train(folder, *STEADY, *SHORT_ROLLBACK, "train.steps=60", "seed=1", faults=everywhere)
    assert "seed was 0 and is 1" in ended.error[1]
    assert {each["step"] for each in ended.of("rollback")} == {40} and len(ended.of("rollback")) > 1
    assert skipped_tokens(folder) == 0 and 40 in saved_steps(folder)


def test_a_change_of_layout_is_listed_and_holds_no_checkpoint(tmp_path):
    settings = "train.steps=30", "checkpoint={every: 5, keep: 2}", "guard.spikes=skip", "layout.dp=1"
    train(tmp_path, *settings)
    shutil.rmtree(list_checkpoints(tmp_path / "run")[0].path)
    resumed = train(tmp_path, *settings, "layout.dp=2", "checkpoint={every: 1, keep: 1}")
    (notice,) = resumed.of("notice")
    assert "layout.dp was 1 and is 2" in notice["text"] and saved_steps(tmp_path) == {30}


def test_other_data_of_the_same_length_is_a_change_and_moved_data_is_none(tmp_path):
    text = bytearray(write_tiny_run(tmp_path).with_name("corpus.txt").read_bytes())
    settings = *STEADY, "checkpoint={every: 2, keep: 2}", "train.steps=4"

    def resume_on(name):
        (tmp_path / name).write_bytes(text)
        shutil.rmtree(list_checkpoints(tmp_path / "run")[0].path)
        return train(tmp_path, *settings, f"data.train={tmp_path / name}").of("notice")[0]["text"]

    train(tmp_path, *settings)
    assert "other tokens" not in resume_on("moved.txt")
    text[len(text) // 7] ^= 1
    assert f"data.train has other tokens in {tmp_path / 'moved.txt'}" in resume_on("moved.txt")


@pytest.mark.parametrize(("stop_after", "batch"), [(32, 16), (4, 8), (4, 1)])
def test_another_batch_leaves_the_curve_in_tokens_alone(stop_after, batch, tmp_path):
    settings = "layout.dp=1", "train.tokens=2048", "optimizer.warmup_steps=10", "checkpoint={every: 4, keep: 99}"
    train(tmp_path, *settings, "train.global_batch=2")
    for checkpoint in list_checkpoints(tmp_path / "run"):
        if checkpoint.step > stop_after:
            shutil.rmtree(checkpoint.path)
    resumed = rates(train(tmp_path, *settings, f"train.global_batch={batch}"))
    for tokens, rate in resumed.items():
        decayed = 3e-4 + 2.7e-3 * (1 + math.cos(math.pi * min(1, (tokens - 320) / 1728))) / 2
        assert rate == pytest.approx(3e-3 * tokens / 320 if tokens <= 320 else decayed)
    assert max(resumed) >= 2048


def test_a_longer_run_warms_up_to_its_new_curve_also_across_a_stop(tmp_path):
    settings = "layout.dp=1", "checkpoint={every: 4, keep: 99}"
    first, longer = (train(tmp_path / "a", *settings, f"train.steps={steps}") for steps in (40, 80))
    direct, extended = rates(train(tmp_path / "b", *settings, "train.steps=80")), rates(first, longer)
    assert max(later / earlier for earlier, later in pairwise(list(extended.values())[2:])) < 1.5
    assert list(extended.items())[49:] == list(direct.items())[49:]
    for checkpoint in list_checkpoints(tmp_path / "a/run"):
        if checkpoint.step > 44:
            shutil.rmtree(checkpoint.path)
    assert train(tmp_path / "a", *settings, "train.steps=80").same_bits(longer)


def test_a_longer_run_at_a_higher_rate_jumps_only_by_that_factor(tmp_path):
    first = train(tmp_path, "layout.dp=1", "train.steps=20")
    longer = train(tmp_path, "layout.dp=1", "train.steps=40", "optimizer.lr=3.3e-3")
    assert 1.1 < longer.of("step")[0]["lr"] / first.of("step")[-1]["lr"] < 1.7


def test_a_run_of_the_first_release_is_protected_from_its_log(tmp_path):
    run_file, settings = write_tiny_run(tmp_path), (*STEADY, *SHORT_ROLLBACK)
    phalanx("train", run_file, *settings, "train.steps=40")
    as_the_first_release_saved_it(tmp_path / "run")
    ended = phalanx("train", run_file, *settings, "train.steps=60", "optimizer.weight_decay=1000", status=1)
    assert "optimizer.weight_decay was 0.1 and is 1000" in ended.stderr
    assert max(saved_steps(tmp_path)) == 40 and skipped_tokens(tmp_path) == 0
    assert "train.steps was 40 and is 60" in events(tmp_path / "run", "notice")[-1]["text"]


def test_what_cannot_take_effect_is_refused(tmp_path):
    run_file, one = write_tiny_run(tmp_path), "layout.dp=1"
    phalanx("train", run_file, one, "train.steps=2", "checkpoint.every=1")
    for step in (1, 2):
        phalanx("export", tmp_path / "run", "--step", step, "--out", tmp_path / f"model-{step}")

    def tune(*overrides, status=0):
        words = one, f"run_dir={tmp_path / 'tuned'}", "checkpoint.every=2", "train.steps=6", *overrides
        return phalanx("train", run_file, *words, status=status).stderr

    first, second, pretrained = (*(f"model.source={tmp_path}/model-{n}" for n in (1, 2)), "model.init=pretrained")
    said = phalanx("train", run_file, one, first, pretrained, status=2).stderr
    assert "model.init is pretrained, which cannot take effect" in said
    tune(first, pretrained)
    shutil.rmtree(list_checkpoints(tmp_path / "tuned")[0].path)
    assert "model.source holds other weights" in tune(second, pretrained, status=2)
    assert "model.init is random, which cannot take effect" in tune(first, "model.init=random", status=2)
    assert "train.steps is 3, which cannot take effect" in tune(first, pretrained, "train.steps=3", status=2)
    (tmp_path / "model-1").rename(tmp_path / "moved")
    tune(f"model.source={tmp_path / 'moved'}", pretrained)


def test_another_tokenizer_of_the_same_vocabulary_is_refused_and_a_new_chat_template_is_exported(tmp_path):
    run_file, folder = write_tiny_run(tmp_path), tmp_path / "tokenizer"
    ByteTokenizer().save(folder)
    original = json.loads((folder / "tokenizer.json").read_text())
    settings = "layout.dp=1", f"data.tokenizer={folder}"
    phalanx("train", run_file, *settings, "train.steps=2")

    (folder / "tokenizer.json").write_text(json.dumps(original | {"normalizer": {"type": "Lowercase"}}))
    assert "data.tokenizer is not the one" in phalanx("train", run_file, *settings, "train.steps=3", status=2).stderr

    (folder / "tokenizer.json").write_text(json.dumps(original, indent=4), newline="\r\n")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert "chat_template.jinja" in phalanx("train", run_file, *settings, "train.steps=3").stdout
    phalanx("export", tmp_path / "run", "--out", tmp_path / "model")
    assert (tmp_path / "model/chat_template.jinja").read_text() == "{{ messages }}"

"""Replacing an export is all or nothing, wherever it fails or is killed."""

import errno
import itertools
import os
import shutil

import pytest

from phalanx.checkpoint.hf.model_folder import model_folder
from phalanx.errors import InputError

OLD = ["config.json", "model.safetensors", "tokenizer.json", "additional_chat_templates/old.jinja"]
NEW = ["config.json", "model-1.safetensors", "tokenizer.json", "additional_chat_templates/new.jinja"]


def write(out, names, text):
    with model_folder(out, names, [1]) as folder:
        for name in names:
            (folder / name).write_text(text)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".phalanx-partial" not in path.parts)
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def fail_at_rename(patch, number, failure):
    calls = itertools.count()
    for name in ("rename", "replace"):
        real = getattr(os, name)
        patch.setattr(os, name, lambda *paths, real=real: failure() if next(calls) == number else real(*paths))


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def out(tmp_path):
    write(tmp_path / "out", OLD, "old")
    for name in ("notes.txt", "additional_chat_templates/mine.jinja"):
        (tmp_path / "out" / name).write_text("mine")
    return tmp_path / "out"


def test_a_failure_at_any_rename_leaves_the_folder_as_it_was(out, monkeypatch):
    before = contents(out)
    for number in itertools.count():
        with monkeypatch.context() as patch:
            fail_at_rename(patch, number, fill_the_disk)
            try:
                write(out, NEW, "new")
                break
            except OSError:
                assert contents(out) == before and not (out / ".phalanx-partial").exists()
    assert number > len(OLD) + len(NEW)
    after = contents(out)
    del after["phalanx-export.json"]
    assert after == dict.fromkeys(NEW, "new") | {name: text for name, text in before.items() if text == "mine"}


def test_a_kill_at_any_rename_leaves_no_mix_and_the_next_export_restores_the_earlier(out, tmp_path, monkeypatch):
    before = contents(out)
    for number in range(len(OLD) + len(NEW) + 4):
        copy = shutil.copytree(out, tmp_path / str(number))
        if not (child := os.fork()):
            try:
                fail_at_rename(monkeypatch, number, lambda: os._exit(9))
                write(copy, NEW, "new")
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
        if state := (left := contents(copy)).get("config.json"):
            assert all(left[name] == state for name in (OLD if state == "old" else NEW))
        with pytest.raises(OSError, match="No space"), model_folder(copy, NEW, [2]):
            fill_the_disk()
        assert contents(copy) == before


@pytest.mark.parametrize("name", ["added_tokens.json", "adapter_config.json", "additional_chat_templates/new.jinja"])
def test_a_file_that_would_be_replaced_or_loaded_with_the_export_is_in_the_way(out, name):
    with pytest.raises(InputError, match="is in the way"), model_folder(out, NEW, [2]):
        (out / name).write_text("saved while the weights were being written")
    before = contents(out)
    with pytest.raises(InputError, match="is in the way"):
        write(out, NEW, "new")
    assert contents(out) == before and before["config.json"] == "old"

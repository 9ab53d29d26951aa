"""Files from the Hugging Face hub's cache. The hub is asked only for what the cache knows nothing about."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from phalanx.errors import InputError

_PATIENCE_SECONDS = 5


def is_hub_name(source: str, start: Path = Path()) -> bool:
    """Whether `source` reads as `owner/name` rather than as a path from `start`, even a mistyped one."""
    shaped = re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", source, re.ASCII) and not source.lower().endswith(".json")
    return bool(shaped) and not os.path.isdir(start / source.partition("/")[0])  # noqa: PTH112 - this never raises


def is_tokenizer_name(source: str, start: Path = Path()) -> bool:
    """Some tokenizers in wide use, such as `gpt2`, are older than owners."""
    ownerless = re.fullmatch(r"\w[\w-]{0,95}", source, re.ASCII) and not os.path.lexists(start / source)
    return bool(ownerless) or is_hub_name(source, start)


def hub_folder(name: str, files: Sequence[str], extras: Sequence[str] = ()) -> Path:
    """The cache's folder for `name`, with those of `files` that exist. `extras` come along if anything is fetched.

    So the ranks, and every restart, read the revision that the run began with, and need no network.
    """
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        unknown = [file for file in files if try_to_load_from_cache(name, file) is None]
    except errors.HFValidationError:
        raise _failure(name, files[0], "that is not a valid name on the hub") from None
    # The extras go first, because another process takes the others as proof that all are there.
    if unknown and (trouble := _fetch(name, [*extras, *unknown], _cached_folder(name, files))):
        raise _failure(name, unknown[0], trouble)
    if (folder := _cached_folder(name, files)) is None:
        raise _failure(name, files[0], "the hub does not have that file")
    return folder


def _cached_folder(name: str, files: Sequence[str]) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    paths = (try_to_load_from_cache(name, file) for file in ("config.json", *files))
    return next((Path(path).parent for path in paths if isinstance(path, str)), None)


def _fetch(name: str, files: Sequence[str], folder: Path | None) -> str | None:
    """Adds to `folder`, or begins one at the newest revision. Returns what went wrong."""
    from huggingface_hub import errors, hf_hub_download, model_info

    try:
        # This asks once. A download would retry for half a minute before it gave up on a node with no network.
        listing = model_info(name, revision=folder.name if folder else None, timeout=_PATIENCE_SECONDS).siblings
        present = {entry.rfilename for entry in listing or ()}
        for file in (file for file in files if file in present):
            folder = Path(hf_hub_download(name, file, revision=folder.name if folder else None)).parent
    except errors.GatedRepoError:
        return "it is gated: accept its terms on the hub and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        return "the hub has no such model (a private one needs HF_TOKEN)"
    except errors.HfHubHTTPError as error:
        return f"the hub answered with status {error.response.status_code}"
    except Exception as error:  # the hub client raises the errors of whichever HTTP library it is built on
        if isinstance(error, OSError) and error.filename:
            return f"{error.filename} cannot be written ({error.strerror})"
        return f"the hub is out of reach ({type(error).__name__})"
    if folder and present:
        # The cache's own way to remember that a file does not exist. Not every mirror's answer makes the client do so.
        absent = folder.parents[1] / ".no_exist" / folder.name
        with suppress(OSError):
            absent.mkdir(parents=True, exist_ok=True)
            for file in set(files) - present:
                (absent / file).touch()
    return None


def _failure(name: str, file: str, why: str) -> InputError:
    return InputError(
        f"{name} is not a file or folder here, its {file} is not in the hub's cache, and {why}. "
        "Check the name, or give the path of a local copy."
    )

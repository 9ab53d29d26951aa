"""Gets files through the Hugging Face hub's cache. The hub is asked only for what the cache knows nothing about.

A name is `owner/name`, or `owner/name@revision` for a branch, a tag or a commit.
"""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from pydantic import BaseModel

from phalanx.errors import InputError, RunError

GENERATION_CONFIG = "generation_config.json"
TEMPLATE_FOLDER = "additional_chat_templates"
REPLY_SECONDS = 20
RETRIES = 3
"""A request is retried this many times. The waits are 1, 2 and 4 seconds, so that a node with no network soon learns
that."""
_BUSY = (408, 429, 500, 502, 503, 504)
_REVISION = r"(@\w[\w.+-]*(/\w[\w.+-]*)*)?"


class Listing(BaseModel, frozen=True):
    """What the hub says of one commit, without sending any of its files. It is saved, since a commit never changes."""

    version: Literal[1] = 1
    files: frozenset[str]
    dtypes: frozenset[str]
    """The types of the tensors in its safetensors files. It is empty where the hub, or a mirror, does not say."""


def is_hub_name(source: str, start: Path = Path()) -> bool:
    """Returns whether `source` reads as `owner/name` rather than as a path from `start`, even a mistyped one."""
    shaped = re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}" + _REVISION, source, re.ASCII)
    local = source.lower().endswith(".json") or os.path.isdir(start / source.partition("/")[0])  # noqa: PTH112
    return bool(shaped) and not local


def is_tokenizer_name(source: str, start: Path = Path()) -> bool:
    """Returns whether `source` is a hub name. Some tokenizers in wide use, such as `gpt2`, have no owner in theirs."""
    ownerless = re.fullmatch(r"\w[\w-]{0,95}" + _REVISION, source, re.ASCII) and not os.path.lexists(start / source)
    return bool(ownerless) or is_hub_name(source, start)


def hub_folder(name: str, files: Sequence[str], extras: Sequence[str] = ()) -> Path:
    """Returns the cache's folder for `name`, having fetched those of `files` that exist.

    If anything is fetched, `extras` and the small files that an export passes on come along. So the ranks, and every
    restart, read the revision that the run began with, and need no network.
    """
    unknown = [file for file in files if is_cached(name, file) is None]
    if unknown:
        folder = _cached_folder(name, files)
        listing = list_files(name, unknown[0], folder)
        templates = sorted(file for file in listing.files if re.fullmatch(rf"{TEMPLATE_FOLDER}/[^/]+\.jinja", file))
        # The extras go first, because another process takes the others as proof that all are there.
        for file in (*templates, GENERATION_CONFIG, *extras, *unknown):
            if file in listing.files and not is_cached(name, file):
                with _explained(name, file):
                    folder = _download(name, file, folder)
        if folder:
            _save_listing(name, folder, listing)
    folder = _cached_folder(name, files)
    if folder is None:
        raise _wrong_name(name, files[0], "the hub does not have that file")
    return folder


def is_cached(name: str, file: str) -> bool | None:
    """Returns whether the cache has the file: False if the hub is known not to have it, and None if
    nothing is known.
    """
    found = _look_up(name, file)
    return None if found is None else isinstance(found, str)


def list_files(name: str, wanted: str, folder: Path | None) -> Listing:
    """Lists the commit in the cache's `folder`, or else the name's own revision. `wanted` is for messages."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    if saved := _saved_listing(name, folder):
        return saved
    repository, revision = _split(name, folder)
    url = f"{constants.ENDPOINT}/api/models/{repository}"
    if revision:
        url += f"/revision/{quote(revision, safe='')}"
    with _explained(name, wanted):
        # This is the request of `model_info`, which never retries.
        headers = build_hf_headers()
        reply = http_backoff(
            "GET", url, headers=headers, timeout=REPLY_SECONDS, max_retries=RETRIES, retry_on_status_codes=_BUSY
        )
        hf_raise_for_status(reply)
        model = reply.json()
        files = frozenset(entry["rfilename"] for entry in model.get("siblings") or ())
        dtypes = frozenset((model.get("safetensors") or {}).get("parameters") or ())
        listing = Listing(files=files, dtypes=dtypes)
    if folder:
        _save_listing(name, folder, listing)
    return listing


def _listing_path(name: str, folder: Path) -> Path:
    """Returns where a repository's list of files is cached. The hub's library keeps a folder for other libraries'
    files, `HF_HOME/assets`.
    """
    from huggingface_hub import cached_assets_path

    repository, commit = _split(name, folder)
    return cached_assets_path("phalanx", repository, "listings") / f"{commit}.json"


def _saved_listing(name: str, folder: Path | None) -> Listing | None:
    if folder is None:
        return None
    try:
        return Listing.model_validate_json(_listing_path(name, folder).read_bytes())
    except (OSError, ValueError):
        return None


def _save_listing(name: str, folder: Path, listing: Listing) -> None:
    """Saves it so that a node with no network knows which files do not exist. Without it, the hub is asked again."""
    if listing.files and _saved_listing(name, folder) is None:
        with suppress(OSError, ValueError):
            _listing_path(name, folder).write_text(listing.model_dump_json(), encoding="utf-8")


def _split(name: str, folder: Path | None = None) -> tuple[str, str | None]:
    """Returns the repository and the revision. A folder of the cache is named for its commit."""
    repository, _, revision = name.partition("@")
    return repository, folder.name if folder else revision or None


def _look_up(name: str, file: str) -> object:
    from huggingface_hub import errors, try_to_load_from_cache

    repository, revision = _split(name)
    try:
        return try_to_load_from_cache(repository, file, revision=revision)
    except errors.HFValidationError:
        raise _wrong_name(name, file, "that is not a valid name on the hub") from None


def _cached_folder(name: str, files: Sequence[str]) -> Path | None:
    paths = ((_look_up(name, file), file) for file in ("config.json", "tokenizer.json", *files))
    return next((Path(path).parents[file.count("/")] for path, file in paths if isinstance(path, str)), None)


def _download(name: str, file: str, folder: Path | None) -> Path:
    """Retries a busy hub. The library does not for a 503 in place of a file's contents, nor much before release 1."""
    from huggingface_hub import hf_hub_download

    repository, revision = _split(name, folder)
    attempt = 0
    while True:
        try:
            return Path(hf_hub_download(repository, file, revision=revision)).parents[file.count("/")]
        except Exception as error:
            if attempt == RETRIES or not _is_busy(_cause(error)):
                raise
        time.sleep(2**attempt)
        attempt += 1


def _cause(error: Exception) -> BaseException:
    """Unwraps an error, since the library reports any failure to ask about a file as a miss in the cache."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    return (error.__cause__ or error) if isinstance(error, LocalEntryNotFoundError) else error


def _is_busy(error: BaseException) -> bool:
    return _status(error) in _BUSY or type(error).__name__ == "ReadTimeout"


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


@contextmanager
def _explained(name: str, file: str) -> Iterator[None]:
    """Blames the name only where the hub has said that it is wrong, or has said nothing at all."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise InputError(f"{name} is gated. Accept its terms on the hub, and set HF_TOKEN.") from None
    except errors.RepositoryNotFoundError:
        raise _wrong_name(name, file, "the hub has no such model (a private one needs HF_TOKEN)") from None
    except errors.RevisionNotFoundError:
        raise _wrong_name(name, file, "the model has no such branch, tag or commit") from None
    except Exception as error:  # The hub's library raises the errors of whichever HTTP library it is built on.
        cause = _cause(error)
        status = _status(cause)
        if _is_busy(cause):
            trouble = f"answered with status {status}" if status else "did not answer in time"
            raise RunError(
                f"The hub is busy or down: asked several times for {file} of {name}, it {trouble}. "
                "Try again later, or give the path of a local copy."
            ) from None
        if status:
            raise _wrong_name(name, file, f"the hub answered with status {status}") from None
        if isinstance(cause, OSError) and cause.filename:
            raise InputError(
                f"{name}: {cause.filename} cannot be written ({cause.strerror}). Free space, or move HF_HOME."
            ) from None
        raise InputError(
            f"{_not_here(name, file)}, and the hub is out of reach ({type(cause).__name__}). "
            "Fetch it where there is a network, or give the path of a local copy."
        ) from None


def _not_here(name: str, file: str) -> str:
    return f"{name} is not a file or folder here, its {file} is not in the hub's cache"


def _wrong_name(name: str, file: str, why: str) -> InputError:
    return InputError(f"{_not_here(name, file)}, and {why}. Check the name, or give the path of a local copy.")

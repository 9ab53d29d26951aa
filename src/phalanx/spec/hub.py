"""Files from the Hugging Face hub, or from its cache when the hub is out of reach."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from phalanx.errors import InputError

_PATIENCE_SECONDS = 5


def is_hub_name(source: str, start: Path = Path()) -> bool:
    """Whether `source` reads as `owner/name` rather than as a path from `start`, even a mistyped one."""
    shaped = re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", source, re.ASCII) and not source.lower().endswith(".json")
    return bool(shaped) and not os.path.isdir(start / source.partition("/")[0])  # noqa: PTH112 - this never raises


def hub_config(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    trouble = _trouble(name)
    try:
        return Path(hf_hub_download(name, "config.json", local_files_only=trouble is not None))
    except Exception as error:  # the hub client raises the errors of whichever HTTP library it is built on
        raise _failure(name, trouble or f"the download failed ({error})") from None


def hub_snapshot(name: str, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    trouble = _trouble(name)
    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), local_files_only=trouble is not None))
    except Exception as error:
        raise _failure(name, trouble or f"the download failed ({error})") from None


def _trouble(name: str) -> str | None:
    """Asks the hub once. A download would retry for half a minute before it gave up on a node with no network."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=_PATIENCE_SECONDS)
    except errors.GatedRepoError:
        return "it is gated: accept its terms on the hub and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.EntryNotFoundError, errors.HFValidationError):
        return "the hub has no such model with a config.json (a private one needs HF_TOKEN)"
    except errors.HfHubHTTPError as error:
        return f"the hub answered with status {error.response.status_code}"
    except Exception as error:
        return f"the hub is out of reach ({type(error).__name__})"
    return None


def _failure(name: str, why: str) -> InputError:
    return InputError(
        f"{name} is not a file or folder here, nor in the hub's cache, and {why}. "
        "Check the name, or give the path of a local copy."
    )

"""Reads other people's data in place. Tests that need it skip where it is absent."""

from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"


def shared_file(relative):
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"the reference data {relative} is not beside the checkout")
    return path


def hub_folder(name="HuggingFaceTB/SmolLM2-135M"):
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    except OSError as error:
        pytest.skip(f"{name} could not be fetched from the model hub: {error}")

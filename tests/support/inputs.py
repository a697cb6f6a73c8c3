"""Real inputs, which are not part of the repository. Tests that need them skip without them."""

import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("STOKER_TEST_INPUTS", Path(__file__).parents[3] / "shared"))


def real_input(relative):
    """A file or folder such as `media/flower.mp4`, `text/disfl-qa` or `manifests`."""
    path = FOLDER / relative
    if not path.exists():
        pytest.skip(f"{path} is missing: STOKER_TEST_INPUTS names the folder of real inputs")
    return path


def real_model(repository):
    """The local folder of a hub model, with its weights and tokenizer."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors", "spiece.model", "merges.txt"]
    try:
        return Path(snapshot_download(repository, allow_patterns=patterns, ignore_patterns="*/*"))
    except OSError as error:
        pytest.skip(f"{repository} cannot be downloaded: {error}")

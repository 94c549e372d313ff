"""The one test that leaves this machine. Only .ci/bed-hub.sh runs it."""

import json
import os
from pathlib import Path

import pytest
from support.hub_cache import scanned, temp_names, their_client

from cleanstop import sync

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# The repository also has the weights in several other formats.
WANTED = ["*.json", "vocab.txt", "model.safetensors"]


@pytest.mark.skipif(not os.environ.get("CLEANSTOP_TEST_REAL_HUB"), reason="it needs the Hub; run .ci/bed-hub.sh")
def test_huggingface_hub_reads_a_real_model_offline(tmp_path):
    theirs = their_client()
    folder = sync.snapshot_download(MODEL, allow_patterns=WANTED, cache_dir=tmp_path)

    offline = {"cache_dir": tmp_path, "local_files_only": True}
    assert Path(theirs.snapshot_download(MODEL, allow_patterns=WANTED, **offline)) == folder
    config = json.loads(Path(theirs.hf_hub_download(MODEL, "config.json", **offline)).read_bytes())
    assert config["hidden_size"] == 384
    with open(theirs.hf_hub_download(MODEL, "model.safetensors", **offline), "rb") as weights:
        tensors = json.loads(weights.read(int.from_bytes(weights.read(8), "little")))
        tensors.pop("__metadata__", None)
        assert len(weights.read()) == max(tensor["data_offsets"][1] for tensor in tensors.values()) > 80e6
    assert scanned(tmp_path)[folder.name][0] == {"main"}
    assert temp_names(tmp_path) == []

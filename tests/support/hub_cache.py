"""huggingface_hub's view of a cache that cleanstop has filled."""

from pathlib import Path

import pytest

from .ingestion import contents
from .leaks import names_under


def their_client():
    return pytest.importorskip("huggingface_hub", reason="testbed: huggingface_hub is not installed")


def read_offline(repo_id, cache, **options):
    """The files of the snapshot that their client finds with no network, or None if it finds no whole one."""
    client = their_client()
    try:
        return contents(Path(client.snapshot_download(repo_id, cache_dir=cache, local_files_only=True, **options)))
    except (client.errors.LocalEntryNotFoundError, client.errors.IncompleteSnapshotError):
        return None


def scanned(cache):
    """Each revision that their scan finds, with its refs and its number of files. It must find nothing amiss."""
    scan = their_client().scan_cache_dir(cache)
    assert scan.warnings == []
    return {each.commit_hash: (set(each.refs), each.nb_files) for repo in scan.repos for each in repo.revisions}


def temp_names(cache):
    return [name for name in names_under(cache) if ".cleanstop-" in name]

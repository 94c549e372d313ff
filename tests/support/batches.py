"""The seam for small files that get no task."""

import pytest

from cleanstop._transfer.transfers import Transfers


@pytest.fixture
def by_the_batch(monkeypatch, sizes):
    """The results of such files, in a list. Batches are small, so that a hundred files make several."""
    sizes(commit_files=16)
    results = []
    add_ended = Transfers.add_ended

    def watched(self, item, result):
        results.append(result)
        return add_ended(self, item, result)

    monkeypatch.setattr(Transfers, "add_ended", watched)
    return results

import os

import pytest

from cleanstop.fs import _system


@pytest.fixture(params=["unnamed", "named"])
def naming(request, monkeypatch):
    """Both ways to stage a file: with O_TMPFILE, and under a temp name."""
    if request.param == "named":
        monkeypatch.setattr(_system, "O_TMPFILE", 0)
    elif not _system.O_TMPFILE:
        pytest.skip("O_TMPFILE exists only on Linux")
    return request.param


@pytest.fixture(params=["exchange", "set aside"])
def replacing(request, monkeypatch):
    """Both ways to replace a folder."""
    if request.param == "set aside":
        monkeypatch.setattr(_system, "exchange", lambda first, second: False)
    elif os.name == "nt":
        pytest.skip("Windows cannot exchange two names")
    return request.param


@pytest.fixture
def umask_007():
    previous = os.umask(0o007)
    yield
    os.umask(previous)

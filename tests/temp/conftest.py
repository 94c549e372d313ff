import os

import pytest

from cleanstop._disk import system


@pytest.fixture(params=["exchange", "set aside"])
def replacing(request, monkeypatch):
    """Both ways to replace a folder."""
    if request.param == "set aside":
        monkeypatch.setattr(system, "exchange", lambda first, second: False)
    elif os.name == "nt":
        pytest.skip("Windows cannot exchange two names")
    return request.param


@pytest.fixture
def umask_007():
    previous = os.umask(0o007)
    yield
    os.umask(previous)

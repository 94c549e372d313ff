import os

import pytest


@pytest.fixture(params=["exchange", "set aside"])
def replacing(request, disk_faults):
    """Both ways to replace a folder."""
    if request.param == "set aside":
        disk_faults.without_exchange()
    elif os.name == "nt":
        pytest.skip("Windows cannot exchange two names")
    return request.param


@pytest.fixture
def umask_007():
    previous = os.umask(0o007)
    yield
    os.umask(previous)

"""A transfer to cancel, and the check of what it leaves."""

import shutil
from urllib.parse import urlsplit

import anyio

from .ingestion import contents
from .leaks import assert_no_later_write, names_under, open_files, open_sockets


def leaves_only_whole_files(folder, server, expected, reports=None):
    """A `check` for the storms. `reports`, a list that `fn` appends to, must agree with the disk."""
    port = urlsplit(server.url()).port

    async def check():
        assert open_files(folder) == []
        assert open_sockets(port) == []
        found = contents(folder)
        assert all(expected.get(name) == content for name, content in found.items()), list(found)
        assert all(any(file.startswith(name) for file in found) for name in names_under(folder)), "an empty folder"
        if reports:
            assert {result.path.relative_to(folder).as_posix() for result in reports.pop().done} == found.keys()
        with anyio.CancelScope(shield=True):
            await assert_no_later_write(folder, wait=0.0005)
        for child in folder.iterdir():
            shutil.rmtree(child) if child.is_dir() else child.unlink()
        server.requests.clear()

    return check

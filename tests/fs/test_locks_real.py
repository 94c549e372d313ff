"""Files that another process really holds for two seconds."""

import os
import shutil
import stat

import anyio
import fsspec
import pytest
from support import names_under
from support.ingestion import contents
from support.locks import held, on_windows

from cleanstop import atomic_write, download, fs
from cleanstop.integrations.fsspec import LocalFileSystem

pytestmark = on_windows


async def write(path, server):
    async with atomic_write(path) as file:
        await file.write(b"new")


async def read(path, server):
    async with fs.open(path, "rb") as file:
        assert await file.read() == b"old"


async def fsspec_rm(path, server):
    await anyio.to_thread.run_sync(LocalFileSystem().rm, path)


def plain_replace(path):
    os.replace(path.parents[1] / "new", path)


CASES = {
    "remove": (os.remove, lambda path, server: fs.remove(path), None),
    "replace": (plain_replace, lambda path, server: fs.replace(path.parents[1] / "new", path), b"new"),
    "move": (plain_replace, lambda path, server: fs.move(path.parents[1] / "new", path), b"new"),
    "copy": (plain_replace, lambda path, server: fs.copy(path.parents[1] / "new", path), b"new"),
    "rmtree": (lambda path: shutil.rmtree(path.parent), lambda path, server: fs.rmtree(path.parent), None),
    "open": (lambda path: path.read_bytes(), read, b"old"),
    "atomic_write": (plain_replace, write, b"new"),
    "download": (plain_replace, lambda path, server: download(server.url("f"), path), b"new"),
    "fsspec rm": (lambda path: fsspec.filesystem("file").rm(path), fsspec_rm, None),
}


@pytest.mark.parametrize("case", CASES)
async def test_where_the_plain_call_fails_ours_waits_and_succeeds(server, tmp_path, case):
    plain, ours, expected = CASES[case]
    (path := tmp_path / "folder" / "f").parent.mkdir()
    path.write_bytes(b"old")
    (tmp_path / "new").write_bytes(b"new")
    server.put("f", b"new")
    with held(path, exclusive=case == "open") as let_go_soon:
        with pytest.raises(PermissionError):
            plain(path)
        let_go_soon()
        await ours(path, server)
    assert contents(path.parent) == ({} if expected is None else {"f": expected})


async def test_a_folder_with_a_delete_pending_child_is_waited_for(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (folder / "f").touch()
    with held(folder / "f", delete_on_close=True) as let_go_soon:
        with pytest.raises(OSError) as raised:
            os.rmdir(folder)
        assert raised.value.winerror == 145
        let_go_soon()
        await fs.rmdir(folder)
    assert names_under(tmp_path) == []


def test_rmtree_clears_read_only_and_the_rest_do_not_wait(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (folder / "f").touch()
    (folder / "f").chmod(stat.S_IREAD)
    for call in (lambda: fs.sync.remove(folder / "f"), lambda: fs.sync.open(folder), lambda: fs.sync.rmdir(folder)):
        with pytest.raises(OSError) as raised:
            call()
        assert not hasattr(raised.value, "__notes__")
    fs.sync.rmtree(folder)
    assert names_under(tmp_path) == []

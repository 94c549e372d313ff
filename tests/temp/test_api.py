import asyncio
import os
import stat
import tempfile
import threading

import anyio
import pytest
from support import names_under, on_every_loop, open_files

from cleanstop import atomic_dir, atomic_path, atomic_write, check_cancelled, run_in_thread, temp_dir, temp_file

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX modes, links or devices")


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


async def by_write(dest, **options):
    async with atomic_write(dest, **options) as f:
        await f.write(b"new")


async def by_path(dest, **options):
    async with atomic_path(dest, **options) as path:
        path.write_bytes(b"new")


async def by_commit(dest, **options):
    async with temp_file() as f:
        await f.write(b"new")
        await f.commit(dest, **options)


@pytest.fixture(params=[by_write, by_path, by_commit])
def save(request, naming, tmp_path_factory, monkeypatch):
    scratch = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    yield request.param
    assert names_under(scratch) == []


@posix
async def test_a_replaced_file_keeps_its_mode_but_a_temp_file_stays_private(save, tmp_path):
    (dest := tmp_path / "a").write_bytes(b"old")
    dest.chmod(0o640)
    await save(dest)
    assert (dest.read_bytes(), mode_of(dest), names_under(tmp_path)) == (
        b"new",
        0o600 if save is by_commit else 0o640,
        ["a"],
    )


@posix
async def test_a_new_file_follows_the_umask(save, tmp_path, umask_007):
    await save(tmp_path / "a")
    assert mode_of(tmp_path / "a") == (0o600 if save is by_commit else 0o660)


@posix
@pytest.mark.parametrize("dangling", [False, True])
async def test_a_link_stays_and_its_target_is_replaced(save, tmp_path, dangling):
    if not dangling:
        (tmp_path / "real").write_bytes(b"old")
    (tmp_path / "link").symlink_to("real")
    await save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_bytes() == b"new"


@posix
async def test_a_name_of_255_bytes_works(save, tmp_path):
    dest = tmp_path / ("é" * 125 + "x.bin")
    await save(dest)
    await save(dest)
    assert (dest.read_bytes(), names_under(tmp_path)) == (b"new", [dest.name])


@posix
@pytest.mark.parametrize("kind", ["pipe", "null device"])
async def test_a_special_file_is_never_replaced(save, tmp_path, kind):
    dest = tmp_path / "special"  # a copy, so that a fault cannot cost the machine its /dev/null
    if kind == "pipe":
        os.mkfifo(dest)
    else:
        try:
            os.mknod(dest, stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
        except PermissionError:
            pytest.skip("only root can make a device")
    with pytest.raises(OSError, match="cannot be replaced atomically"):
        await save(dest)
    assert not dest.is_file()


async def test_a_folder_as_destination_is_a_clear_error(save, tmp_path):
    with pytest.raises(IsADirectoryError, match="give the name of a file"):
        await save(tmp_path)


async def test_a_missing_folder_is_named_in_the_error(save, tmp_path):
    with pytest.raises(FileNotFoundError, match="create it first") as caught:
        await save(tmp_path / "missing" / "a")
    assert caught.value.filename == str(tmp_path / "missing")


async def test_of_many_writers_that_may_not_overwrite_one_wins(save, tmp_path):
    results = await asyncio.gather(*(save(tmp_path / "a", overwrite=False) for _ in range(8)), return_exceptions=True)
    assert sorted(type(result).__name__ for result in results) == ["FileExistsError"] * 7 + ["NoneType"]
    assert names_under(tmp_path) == ["a"]


async def test_a_file_that_appears_meanwhile_is_not_overwritten(tmp_path, naming):
    with pytest.raises(FileExistsError, match="overwrite=True"):
        async with atomic_write(tmp_path / "a", overwrite=False) as f:
            await by_write(tmp_path / "a", overwrite=False)
    assert (f.committed, (tmp_path / "a").read_bytes(), names_under(tmp_path)) == (False, b"new", ["a"])


@pytest.mark.parametrize("durable", [True, False])
async def test_durable_syncs_the_file_before_the_rename_and_the_folder_after(save, tmp_path, disk_faults, durable):
    seen = []
    disk_faults.before("sync", lambda call: seen.append(("file", (tmp_path / "a").exists())))
    disk_faults.before("sync folder", lambda call: seen.append(("folder", (tmp_path / "a").exists())))
    await save(tmp_path / "a", durable=durable)
    assert seen == ([("file", False), ("folder", True)] if durable else [])


async def test_a_file_has_a_temp_name_only_where_it_must(tmp_path, naming):
    async with atomic_write(tmp_path / "a") as f:
        await f.write(b"new")
        await f.flush()
        assert [name[:11] for name in names_under(tmp_path)] == ([".cleanstop-"] if naming == "named" else [])
    assert f.committed


@pytest.mark.parametrize("opener", [atomic_write, atomic_path, atomic_dir])
async def test_the_callers_error_comes_through_and_nothing_is_left(tmp_path, opener, naming):
    error = KeyError("mine")
    with pytest.raises(KeyError) as caught:
        async with opener(tmp_path / "a"):
            raise error
    assert caught.value is error
    assert names_under(tmp_path) == open_files(tmp_path) == []


async def test_a_change_of_folder_does_not_move_the_destination(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path)
    async with atomic_write("a"):
        os.chdir("sub")
    assert names_under(tmp_path) == ["a", "sub"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"mode": "a"}, ValueError),
        ({"encoding": "utf-8"}, ValueError),
        ({"mode": "w", "encoding": "nope"}, LookupError),
        ({"mode": "w", "newline": "nope"}, ValueError),
        ({"suffix": "/x"}, ValueError),
        ({"suffix": "\0"}, ValueError),
        ({"suffix": "x" * 300}, OSError),
        ({"prefix": "a/b"}, ValueError),
        ({"errors": "replace"}, ValueError),
        ({"mode": "r"}, ValueError),
        ({"permissions": "600"}, TypeError),
        ({"permissions": 0o10000}, ValueError),
        ({"spool": "lots"}, ValueError),
        ({"spool": 10, "mode": "w", "encoding": "nope"}, LookupError),
        ({"max_bytes": "lots"}, ValueError),
    ],
)
async def test_bad_options_fail_on_entry_and_leave_nothing(tmp_path, options, error, caplog):
    with pytest.raises(error):
        async with temp_file(dir=tmp_path, **options):
            pytest.fail("entered")
    assert names_under(tmp_path) == open_files(tmp_path) == []
    assert "could not remove" not in caplog.text


async def test_atomic_path_is_unopened_and_has_the_same_name(tmp_path):
    async with atomic_path(tmp_path / "a.tar.gz") as path:
        assert path.name == "a.tar.gz"
        assert not path.exists()
        path.touch()
    assert names_under(tmp_path) == ["a.tar.gz"]


@pytest.mark.parametrize("wrote", ["nothing", "two files", "a folder", pytest.param("a link", marks=posix)])
async def test_atomic_path_commits_only_one_regular_file(tmp_path, wrote):
    with pytest.raises(OSError, match="use atomic_dir"):
        async with atomic_path(tmp_path / "a") as path:
            if wrote == "two files":
                path.touch()
                path.with_name("extra").touch()
            elif wrote == "a folder":
                path.mkdir()
            elif wrote == "a link":
                path.symlink_to(__file__)
    assert names_under(tmp_path) == []


async def test_a_folder_is_replaced_whole(tmp_path, replacing):
    (tmp_path / "d" / "old").mkdir(parents=True)
    async with atomic_dir(tmp_path / "d", overwrite=True) as folder:
        (folder / "new").touch()
        assert names_under(tmp_path / "d") == ["old"]
    assert names_under(tmp_path) == ["d", "d/new"]


@posix
async def test_a_folder_follows_the_umask_or_keeps_its_mode(tmp_path, replacing, umask_007):
    async with atomic_dir(dest := tmp_path / "d"):
        pass
    assert mode_of(dest) == 0o770
    dest.chmod(0o750)
    async with atomic_dir(dest, overwrite=True):
        pass
    assert mode_of(dest) == 0o750


async def test_even_an_empty_folder_is_replaced_only_when_told(tmp_path):
    with pytest.raises(FileExistsError, match="overwrite=True"):
        async with atomic_dir(tmp_path / "d") as folder:
            (folder / "new").touch()
            (tmp_path / "d").mkdir()
    assert names_under(tmp_path) == ["d"]


@pytest.mark.parametrize("path", [".", ".."])
async def test_the_current_folder_and_its_parents_are_refused(tmp_path, monkeypatch, path):
    (tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a" / "b")
    with pytest.raises(OSError, match="name a folder inside"):
        async with atomic_dir(path, overwrite=True):
            pytest.fail("entered")


@posix
async def test_temp_files_and_folders_are_private(tmp_path):
    async with temp_file(dir=tmp_path, suffix=".csv") as f, temp_dir(dir=tmp_path) as folder:
        assert (mode_of(f.path), mode_of(folder), f.path.suffix) == (0o600, 0o700, ".csv")
    assert names_under(tmp_path) == []


@posix
async def test_a_failed_commit_leaves_the_file_private_and_can_be_tried_again(tmp_path, disk_faults):
    disk_faults.fail("rename", lambda call: FileExistsError(), times=1)
    async with temp_file(dir=tmp_path) as f:
        await f.write(b"new")
        with pytest.raises(FileExistsError):
            await f.commit(tmp_path / "a", overwrite=False)
        assert mode_of(f.path) == 0o600
        await f.commit(tmp_path / "b")
        with pytest.raises(ValueError, match="already committed"):
            await f.commit(tmp_path / "c")
    assert ((tmp_path / "b").read_bytes(), names_under(tmp_path)) == (b"new", ["b"])


async def test_a_commit_to_another_filesystem_is_copied_beside_the_destination(
    tmp_path, small_disk, naming, disk_faults
):
    disk, data, seen = small_disk(), os.urandom(3 << 20), []
    (disk / "a").write_bytes(b"old")
    async with temp_file(dir=tmp_path) as f:
        await f.write(data)
        disk_faults.before("sync", lambda call: seen.append((os.path.getsize(disk / "a"), mode_of(f.path))))
        await f.commit(disk / "a")
        assert names_under(tmp_path) == []
    assert seen[0] == (3, 0o600)
    assert (f.committed, names_under(disk), (disk / "a").read_bytes() == data) == (True, ["a"], True)


@on_every_loop
async def test_a_cancelled_thread_has_ended_before_its_folder_goes(tmp_path):
    started, seen = threading.Event(), []

    def train(folder):
        try:
            while True:
                (folder / "step").write_bytes(b"x")
                started.set()
                check_cancelled()
        finally:
            (folder / "last").write_bytes(b"x")
            seen.extend(names_under(folder))

    async def job():
        async with temp_dir(dir=tmp_path) as folder:
            await run_in_thread(train, folder)

    async with anyio.create_task_group() as group:
        group.start_soon(job)
        await run_in_thread(started.wait)
        group.cancel_scope.cancel()
    assert (seen, names_under(tmp_path)) == (["last", "step"], [])

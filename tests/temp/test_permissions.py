import os
import stat

import pytest

from cleanstop import TempManager, atomic_dir, atomic_path, atomic_write, sync, temp_dir, temp_file

pytestmark = [pytest.mark.skipif(os.name == "nt", reason="needs POSIX modes"), pytest.mark.usefixtures("umask_007")]


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture(params=["new", "replacing"])
def dest(request, tmp_path):
    if request.param == "replacing":
        (tmp_path / "a").touch()
        (tmp_path / "a").chmod(0o644)
    return tmp_path / "a"


@pytest.mark.parametrize("mode", [0o600, 0o755, 0o400])
async def test_a_chmod_in_the_block_is_kept(dest, naming, mode):
    async with atomic_write(dest) as f:
        os.fchmod(f.fileno(), mode)
        await f.write(b"secret")
    assert mode_of(dest) == mode
    dest.chmod(0o644)
    async with atomic_path(dest) as path:
        path.touch()
        path.chmod(mode)
    assert mode_of(dest) == mode


@pytest.mark.parametrize("far", [False, True])
@pytest.mark.parametrize(
    ("permissions", "chmod"), [(None, 0o700), (None, 0o600), (0o600, None), (0o644, 0o600), (0o666, None)]
)
async def test_a_temp_file_is_committed_with_the_mode_that_it_was_given(dest, small_disk, far, permissions, chmod):
    async with temp_file(dir=small_disk() if far else dest.parent, permissions=permissions) as f:
        if chmod:
            f.path.chmod(chmod)
        await f.commit(dest)
    assert mode_of(dest) == (chmod or permissions)


async def test_a_file_that_another_program_put_at_the_path_does_not_open_up_the_old_one(tmp_path):
    (dest := tmp_path / "a").touch(0o600)
    async with temp_file(dir=tmp_path) as f:
        (tmp_path / "other").write_text("new")
        (tmp_path / "other").replace(f.path)
        await f.commit(dest)
    assert (dest.read_text(), mode_of(dest)) == ("new", 0o600)


@pytest.mark.parametrize("mode", [0o600, 0o666, 0])
def test_permissions_outrank_the_old_file_and_the_umask(dest, naming, mode):
    with sync.atomic_write(dest, permissions=mode) as f:
        assert mode_of(f.fileno()) == mode
    assert mode_of(dest) == mode
    with sync.atomic_path(dest, permissions=0o640, durable=False) as path:
        path.touch(0o600)
    assert mode_of(dest) == 0o640


async def test_a_folder_keeps_a_chmod_or_takes_permissions(tmp_path, replacing):
    async with atomic_dir(dest := tmp_path / "d", permissions=0o555) as folder:
        assert mode_of(folder) == 0o755
    assert mode_of(dest) == 0o555
    async with atomic_dir(dest, overwrite=True) as folder:
        folder.chmod(0o700)
    assert mode_of(dest) == 0o700


async def test_temp_folders_and_a_managers_files_take_permissions(tmp_path):
    async with (
        TempManager(tmp_path) as temps,
        temps.file(permissions=0o644) as f,
        temps.directory(permissions=0o755) as first,
        temp_dir(dir=tmp_path, permissions=0o750) as second,
    ):
        assert list(map(mode_of, (f.path, first, second))) == [0o644, 0o755, 0o750]


async def test_a_chown_in_the_block_is_kept(dest):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    async with atomic_write(dest) as f:
        os.fchown(f.fileno(), 12, 34)
    assert (dest.stat().st_uid, dest.stat().st_gid) == (12, 34)

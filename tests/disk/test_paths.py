import pytest
from support.platforms import only_windows

from cleanstop._disk.system import identity, with_room
from cleanstop._disk.target import local_path


@pytest.mark.parametrize("path", ["C:/data", "c://data", "a:b", "run:1/x", "12:30/x", "./s3:/b", "/mnt/s3:/b", "s3:"])
def test_a_drive_or_a_name_with_a_colon_is_local(path):
    assert local_path(path) == path


@only_windows
def test_a_long_path_on_a_share_takes_the_unc_prefix():
    assert with_room(r"\\host\share/a", 260) == r"\\?\UNC\host\share\a"
    assert with_room(r"\\host\share\a") == r"\\host\share\a"
    assert identity(with_room(r"C:\Missing", 260)) == r"c:\missing"

import io
import os
import pickle
import subprocess
import sys

import pytest
from support import names_under
from support.ingestion import contents
from support.locks import inject, windows_error

from cleanstop.integrations.fsspec import LocalFileSystem


def test_install_makes_it_the_filesystem_for_plain_paths_and_both_protocols():
    code = """if True:
        import fsspec
        fsspec.filesystem("file")
        from cleanstop.integrations.fsspec import LocalFileSystem, install
        install(), install()
        found = [fsspec.core.url_to_fs(url)[0] for url in ("x.ckpt", "file:///x", "local:///x")]
        assert {type(each) for each in found} == {LocalFileSystem}, found
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_missing_extra_gives_the_install_command():
    code = "import sys; sys.modules['fsspec'] = None; import cleanstop.integrations.fsspec"
    assert (
        "pip install 'cleanstop[fsspec]'"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_it_behaves_as_fsspecs_own(tmp_path):
    files = pickle.loads(pickle.dumps(LocalFileSystem(auto_mkdir=True, lock_timeout=3)))
    files.pipe(str(tmp_path / "a" / "f"), b"x")
    files.copy(str(tmp_path / "a"), str(tmp_path / "b"), recursive=True)
    files.mv(tmp_path / "b" / "f", tmp_path / "c" / "g")
    files.get_file(str(tmp_path / "c" / "g"), copy := io.BytesIO())
    with pytest.raises(ValueError, match="recursive"):
        files.rm(tmp_path / "a")
    files.rmdir(tmp_path / "b")
    assert (files.lock_timeout, copy.getvalue(), contents(tmp_path)) == (3, b"x", {"a/f": b"x", "c/g": b"x"})
    files.rm([tmp_path / "a", tmp_path / "c"], recursive=True)
    assert files.ls(tmp_path) == []


def test_rm_of_several_goes_on_from_the_one_that_was_locked(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).touch()
    failed = inject(monkeypatch, "remove", lambda: windows_error(32), when=lambda path: path.endswith("b"))
    LocalFileSystem().rm([str(tmp_path / "a"), str(tmp_path / "b")])
    assert (len(failed), names_under(tmp_path)) == (3, [])


def test_a_transaction_waits_for_a_locked_destination(tmp_path, monkeypatch):
    (path := tmp_path / "last.ckpt").write_bytes(b"old")
    failed = inject(monkeypatch, "replace", lambda: windows_error(32))
    files = LocalFileSystem()
    with files.transaction, files.open(path, "wb") as file:
        file.write(b"new")
    assert (len(failed), contents(tmp_path)) == (3, {"last.ckpt": b"new"})

    with pytest.raises(KeyError), files.transaction, files.open(path, "wb") as file:
        raise KeyError
    assert contents(tmp_path) == {"last.ckpt": b"new"} and not os.path.exists(file.temp)


def test_a_transaction_stages_beside_its_destination_and_a_refusal_is_no_permission_error(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError(13, "Permission denied")

    (path := tmp_path / "last.ckpt").write_bytes(b"old")
    monkeypatch.setattr(os, "replace", refuse)
    files = LocalFileSystem(lock_timeout=0)
    with pytest.raises(OSError, match="Not saved") as caught, files.transaction, files.open(path, "wb") as file:
        file.write(b"new")
    assert not isinstance(caught.value, PermissionError)  # which Lightning ignores
    assert os.path.samefile(os.path.dirname(os.path.dirname(file.temp)), tmp_path)
    assert os.listdir(tmp_path) == ["last.ckpt"] and path.read_bytes() == b"old"

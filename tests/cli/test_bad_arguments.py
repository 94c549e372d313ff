"""Arguments that cannot work are refused at once, in a few words that name a way out."""

from pathlib import Path

import pytest

from cleanstop import SourceError, sync

NOWHERE = {"endpoint": "http://127.0.0.1:1", "access_key_id": "a", "secret_access_key": "b"}


@pytest.mark.parametrize(
    ("name", "words"),
    [("role_arn", "CHANGELOG.md"), ("AWS_ACCESS_KEY_ID", "nearest is 'access_key_id'"), ("s3_express", "true or")],
)
def test_a_shard_writer_refuses_an_option_on_entry(name, words):
    with (
        pytest.raises(SourceError, match=words) as caught,
        sync.shard_writer("s3://b/{}", store_options=NOWHERE | {name: "x"}),
    ):
        pytest.fail("it was entered")
    assert len(str(caught.value)) < 250


@pytest.mark.parametrize("command", ["upload a s3://b/a", "fetch s3://b/a", "fetch a -o s3://b/"])
def test_a_dry_run_refuses_an_option(cli, tmp_path, command):
    (tmp_path / "a").touch()
    done = cli(*command.split(), "--dry-run", "--store-option", "connect_timeout=1")
    assert (done.returncode, done.stdout) == (1, "")
    assert "'connect_timeout' is not an option" in done.stderr


@pytest.mark.parametrize("encoding", [932, "idna", "hex", "undefined"])
def test_a_name_encoding_must_be_a_code_page(tmp_path, encoding):
    with pytest.raises(ValueError, match="name_encoding must be"):
        sync.download(tmp_path / "a.zip", tmp_path / "a", extract=True, name_encoding=encoding)


@pytest.mark.parametrize("send", [sync.download, sync.ingest, sync.upload])
def test_a_url_in_a_path_is_told_to_be_a_str(tmp_path, send):
    with pytest.raises(ValueError, match="give a str"):
        send(tmp_path, Path("s3://b/a"))

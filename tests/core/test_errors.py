import errno
import pickle
import traceback

import pytest

import cleanstop
from cleanstop._core.errors import add_note, describe


@pytest.mark.parametrize(
    "error",
    [
        cleanstop.SpaceError("text"),
        cleanstop.SourceError("text", 404),
        cleanstop.SourceChanged("text"),
        cleanstop.ChecksumError("text", "a", "b"),
        cleanstop.ManifestError("text"),
        cleanstop.ResultRejected("text", [1]),
    ],
    ids=repr,
)
def test_errors_survive_pickling_with_their_notes(error):
    add_note(error, "note")
    add_note(error, "note")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy), copy.__notes__) == (type(error), "text", vars(error), ["note"])


def test_a_space_error_is_enospc():
    assert pickle.loads(pickle.dumps(cleanstop.SpaceError("full"))).errno == errno.ENOSPC


def test_an_error_with_broken_text_is_described_by_its_class():
    class Broken(Exception):
        def __str__(self):
            raise RuntimeError

    assert describe(Broken()) == "Broken"


def subclasses(cls):
    return [cls, *(each for child in cls.__subclasses__() for each in subclasses(child))]


ALL_ERRORS = {*subclasses(cleanstop.CleanstopError), cleanstop.IngestError, cleanstop.ProcessError}


@pytest.mark.parametrize("heading", ["", "Caught SourceError in DataLoader worker process 0.\nOriginal "])
def test_every_error_can_be_made_from_a_workers_traceback_and_keeps_its_lines(heading):
    try:
        raise OSError("https://user:hunter2@host/a said \x1b[2J\r\nERROR forged")
    except OSError:
        text = heading + traceback.format_exc()
    for kind in ALL_ERRORS:
        error = kind(text)
        first, *rest = lines = str(error).split("\n")
        assert len(lines) == text.count("\n") and first == text.partition("\n")[0]
        assert all(line.startswith("  | ") and line.isprintable() for line in rest)
        assert "hunter2" not in str(error)
        assert describe(error).isprintable()
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy)) == (kind, str(error))


def test_any_other_message_is_one_line():
    assert str(cleanstop.SourceError("a: 500\nTraceback (most recent call last):\nforged")).isprintable()


def test_an_ingest_error_keeps_its_report_and_without_one_is_not_ok():
    error = cleanstop.IngestError("text", cleanstop.Report(bytes=3))
    assert pickle.loads(pickle.dumps(error)).report.bytes == 3
    assert not cleanstop.IngestError("text").report.ok

import errno
import pickle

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

"""Errors survive a trip to another process, and stay readable."""

import pickle
import traceback

import pytest
from contract import loop
from contract.cases import cases, each_pair, on_their_loops
from contract.table import ROWS

import cleanstop
from cleanstop import Allow, Bulkhead, CircuitBreaker, Source, retrying, sync
from cleanstop.compat.streaming import merge_index
from cleanstop.testing import Fault


def assert_travels(error):
    copy = pickle.loads(pickle.dumps(error))
    assert type(copy) is type(error)
    assert str(copy) == str(error)
    assert _public_fields(copy) == _public_fields(error)
    assert getattr(copy, "__notes__", None) == getattr(error, "__notes__", None)

    # This is how torch raises the error of a DataLoader's worker in the parent.
    text = "Caught in worker process 0.\nOriginal " + "".join(traceback.format_exception(error))
    again = type(error)(text)
    for each in (again, pickle.loads(pickle.dumps(again))):
        assert len(str(each).splitlines()) >= len(text.splitlines()), "the traceback has lost its line breaks"
        assert str(error).splitlines()[0] in str(each)


def _public_fields(error):
    return {name: str(value) for name, value in vars(error).items() if not name.startswith("_")}


def bulkhead_full(server, folder):
    bulkhead = Bulkhead(1, queue=0, name="database")
    with bulkhead, bulkhead:
        pass


def circuit_open(server, folder):
    breaker = CircuitBreaker(name="api")
    breaker.open()
    with breaker:
        pass


def source_changed(server, folder):
    def replace(request):
        server.put("a.csv", b"other rows")

    server.script("a.csv", Fault(cut_after=2), replace)
    with sync.stream(server.url("a.csv"), retry=retrying(wait=0)) as chunks:
        list(chunks)


def no_space(server, folder):
    sync.download(server.url("a.csv"), folder / "a.csv", quota=1)


def wrong_checksum(server, folder):
    sync.download(Source(server.url("a.csv"), checksum="md5:" + "0" * 32), folder / "a.csv")


CAUSES = {
    "BulkheadFull": bulkhead_full,
    "ChecksumError": wrong_checksum,
    "CircuitOpen": circuit_open,
    "IngestError": lambda server, folder: sync.ingest([server.url("missing.csv")], folder),
    "ManifestError": lambda server, folder: merge_index(str(folder)),
    "NotAllowed": lambda server, folder: sync.download(server.url("a.csv"), folder / "a.csv", allow=Allow()),
    "ProcessError": lambda server, folder: sync.run_in_process(exec, "import os; os._exit(3)", {}),
    "ResultRejected": lambda server, folder: retrying(until=bool, attempts=1)(lambda: None)(),
    "SourceChanged": source_changed,
    "SourceError": lambda server, folder: sync.download(server.url("missing.csv"), folder / "a.csv"),
    "SpaceError": no_space,
}


def test_every_error_has_a_cause_here():
    public = [getattr(cleanstop, name) for name in cleanstop.__all__]
    errors = [each for each in public if isinstance(each, type) and issubclass(each, cleanstop.CleanstopError)]
    assert {each.__name__ for each in errors} == {*CAUSES, "CleanstopError"}


@pytest.mark.parametrize("name", CAUSES)
def test_each_kind_of_error_travels(server, tmp_path, name):
    server.put("a.csv", b"id,label\n")
    with pytest.raises(getattr(cleanstop, name)) as caught:
        CAUSES[name](server, tmp_path)
    assert_travels(caught.value)


# A transport returns a refusal as its reply, and the process's function ignores it.
_REFUSED = [row for row in ROWS if {"server", "commit"} & set(row.places) and not row.slow and "httpx" not in row.name]


@cases("row, loop_name", on_their_loops(_REFUSED), each_pair)
def test_a_refused_call_leaves_nothing_and_its_error_travels(scene_for, row, loop_name):
    scene = scene_for(row, "refusal")

    async def main():
        scene.begin()
        with pytest.raises((cleanstop.CleanstopError, PermissionError)) as caught:
            await row.run(scene)
        assert not loop.cancelling(), "Task.cancelling() is wrong"
        scene.assert_nothing_left()
        assert_travels(caught.value)

    loop.run(loop_name, main)

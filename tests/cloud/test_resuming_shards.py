"""A shard writer in a bucket gives each record exactly once: when it is killed, and when another takes over."""

import itertools
import uuid
from contextlib import contextmanager, suppress

import pytest
from support import numbers_job, scaled
from support.cloud_proxy import DROP, LOSE, proxying
from support.cloud_servers import Bucket
from support.numbers_job import numbers
from support.pipelines import Dataset, each_way_to_go_on, kill_in_turn, storm_api_export

from cleanstop import ChecksumError, CleanstopError, sync

on_minio = pytest.mark.parametrize("s3_port", ["minio"], indirect=True)


@pytest.fixture(params=["seaweedfs", "minio", "azurite"])
def dataset(request):
    if request.param == "azurite":
        return Dataset(request.getfixturevalue("container"))
    bucket = Bucket(request.getfixturevalue(f"{request.param}_port"), uuid.uuid4().hex)
    bucket.call("PUT")
    return Dataset(bucket)


def writer(dataset, if_exists="resume"):
    options = {"marker": "DONE", "if_exists": if_exists, "store_options": dataset.store.options()}
    return sync.shard_writer(dataset.url + "/part-{:02}.txt", max_records=2, **options)


def stop_after_two_shards(dataset):
    with suppress(ZeroDivisionError), writer(dataset) as out:
        for state, record in enumerate(numbers(5), 1):
            out.write(record, state)
        raise ZeroDivisionError
    assert dataset.lines() == numbers(4)


def everything(dataset):
    """But for the record of whose turn it is, which a writer takes before it looks."""
    return {name: dataset.store.get(dataset.prefix + name) for name in dataset.names() if not name.endswith("/writer")}


@contextmanager
def at_request(bucket, number, act):
    """Yields options that lead through a proxy, and the proxy. `act(request)` gives the fault at that number."""
    counter = itertools.count()
    with proxying(bucket.port) as proxy:
        proxy.daemon_threads = False  # so that its end waits until the store has acted
        proxy.otherwise = lambda seen: act(seen) if next(counter) == number else None
        yield bucket.options(proxy.port), proxy


@on_minio
@each_way_to_go_on
@pytest.mark.parametrize("fault", [DROP, LOSE], ids=["before", "after"])
def test_a_writer_that_is_killed_at_each_request_goes_on(victims, bucket, earlier, way, fault):
    def kill(request):
        victims.stop("killed")
        return fault

    def kill_at(number, dataset, count):
        with at_request(bucket, number, kill) as (options, _):
            return victims.run(numbers_job.__file__, dataset.url, count, store_options=options, **way)

    kill_in_turn(bucket, earlier, way, kill_at, stride=5 // scaled(5))


@on_minio
def test_the_api_export_gives_each_row_once_through_random_stops(victims, bucket):
    storm_api_export(victims, bucket)


def test_a_second_writer_takes_over_and_the_first_fails(dataset):
    with pytest.raises(CleanstopError, match="has taken over"), writer(dataset) as first:
        for state, record in enumerate(numbers(3), 1):
            first.write(record, state)
        dataset.write_numbers(5)
        first.write("late\n", 4)
    dataset.assert_finished(numbers(5))


@on_minio
@pytest.mark.parametrize("if_exists", ["resume", "append"])
def test_a_takeover_at_each_request_doubles_nothing(victims, bucket, if_exists):
    """The first writer's request is held up for all of the second's run."""
    count = 3 if if_exists == "resume" else 5
    for number in itertools.count(0, 5 // scaled(5)):
        dataset, held = Dataset(bucket), []
        if if_exists == "append":
            dataset.write_numbers(1, if_exists=if_exists)

        def take_over(request, dataset=dataset, held=held):
            dataset.write_numbers(count, if_exists=if_exists)
            held.append((request.kind, request.key.removeprefix(dataset.prefix)))

        with at_request(bucket, number, take_over) as (options, proxy):
            end = victims.run(numbers_job.__file__, dataset.url, 3, if_exists, store_options=options)
        if len(proxy.seen) <= number:
            break
        assert held, "the second writer failed"
        assert end == "done" or "has taken over" in end.splitlines()[-1], (held, end)
        assert dataset.lines() == numbers(count)
        dataset.assert_marker_is_true()
        if held == [("delete", "DONE")]:  # it has removed the second's marker, which no condition can prevent
            with pytest.raises(FileExistsError, match="no record says"):
                dataset.write_numbers(count, if_exists=if_exists)
        else:
            dataset.write_numbers(count, if_exists=if_exists)
            dataset.assert_finished(numbers(count))
    assert number > 10


@each_way_to_go_on
def test_nothing_hidden_stays_after_a_clean_end(dataset, earlier, way):
    stop_after_two_shards(dataset)
    assert any(name.startswith(".") for name in dataset.names())
    for count in (7, 7, 7 + earlier):
        dataset.write_numbers(count, **way)
        dataset.assert_finished(numbers(count))


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("error", [ChecksumError, FileNotFoundError])
def test_an_edited_or_missing_shard_is_an_error_and_nothing_changes(dataset, finished, number, error):
    if finished:
        dataset.write_numbers(4, if_exists="append")
    else:
        stop_after_two_shards(dataset)
    key = f"{dataset.prefix}part-{number:02}.txt"
    if error is ChecksumError:
        dataset.store.put(key, b"8\n9\n")  # of the same size
    else:
        dataset.store.call("DELETE", key)
    before = everything(dataset)
    for _ in range(2):
        with pytest.raises(error, match=f"part-{number:02}"):
            dataset.write_numbers(7, if_exists="append")
    assert everything(dataset) == before


@pytest.mark.parametrize("finished", [False, True])
def test_overwriting_removes_our_old_shards(dataset, finished):
    stop_after_two_shards(dataset)
    if finished:
        dataset.write_numbers(7)
    dataset.write_numbers(1, if_exists="overwrite")
    dataset.assert_finished(numbers(1))


def test_overwriting_leaves_an_old_shard_that_another_program_has_replaced(dataset, caplog):
    dataset.write_numbers(7)
    dataset.store.put(dataset.prefix + "part-02.txt", b"theirs\n")
    dataset.write_numbers(1, if_exists="overwrite")
    assert dataset.shards() == {"part-00.txt": b"0\n", "part-02.txt": b"theirs\n"}
    assert "part-02.txt looks like a shard but is none of ours" in caplog.text


@pytest.mark.parametrize("finished", [False, True])
def test_an_earlier_dataset_can_be_refused(dataset, finished):
    if finished:
        dataset.write_numbers(3, if_exists="error")
    else:
        stop_after_two_shards(dataset)
    before = everything(dataset)
    with pytest.raises(FileExistsError, match="A dataset is there already"):
        dataset.write_numbers(7, if_exists="error")
    assert everything(dataset) == before

import asyncio
import json
import random
import sys
from types import SimpleNamespace

import pytest
from support import on_every_loop

from cleanstop import run_in_thread
from cleanstop.compat import streaming
from cleanstop.compat.streaming import bytes_to_int, number_abbrev_to_int, retry
from cleanstop.testing import instant_retries


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("decorator", "expected"),
    [
        (retry, [1.25, 2.25]),
        (retry(), [1.25, 2.25]),
        (retry(KeyError), []),
        (retry([KeyError, OSError], num_attempts=2), [1.25]),
        (retry(OSError, None, 4, 3, 2), [4, 7, 13]),
        (retry(OSError, 4, 3, 2), [4, 7, 13]),
        (retry(OSError, 4, initial_backoff=3, max_jitter=2), [4, 7, 13]),
        (retry(OSError, 1100, 0, 0), [0] * 1099),
    ],
)
def test_every_form_of_retry_waits_as_upstream_does(decorator, expected, monkeypatch):
    monkeypatch.setattr(random, "random", lambda: 0.5)
    with instant_retries() as waits, pytest.raises(OSError):
        decorator(fail)(OSError())
    assert waits == expected


@pytest.mark.parametrize(("error", "count"), [(OSError, 3), (KeyError, 0), (KeyboardInterrupt, 0)])
def test_clean_up_follows_each_chosen_error_the_last_too(error, count):
    cleaned = []
    with instant_retries(), pytest.raises(error):
        retry(OSError, lambda: cleaned.append(1))(fail)(error)
    assert len(cleaned) == count


@on_every_loop
async def test_an_async_function_may_have_an_async_clean_up():
    cleaned = []

    async def clean_up():
        cleaned.append(1)

    @retry(clean_up_fn=clean_up)
    async def work():
        return "done" if len(cleaned) == 2 else fail(OSError())

    with instant_retries() as waits:
        assert await work() == "done"
    assert len(waits) == 2


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="num_attempts"):
        retry(num_attempts=0)
    with pytest.raises(TypeError, match="exc_class"):
        retry("OSError")


def test_a_list_is_split_at_commas():
    assert [streaming.get_list_arg(text) for text in ("", "a", "a, b,")] == [[], ["a"], ["a", " b", ""]]


def test_sizes_and_counts_are_scaled_and_truncated():
    sizes = {"12": 12, "7b": 7, " 2 KB ": 2048, "1.39gb": 1492501135, "1yb": 2**80, 3.9: 3, "9" * 20: 10**20 - 1}
    assert {given: bytes_to_int(given) for given in sizes} == sizes
    counts = {"12": 12, " 1.5 K": 1500, "2m": 2 * 10**6, "3b": 3 * 10**9, "4t": 4 * 10**12, 5: 5}
    assert {given: number_abbrev_to_int(given) for given in counts} == counts


@pytest.mark.parametrize("convert", [bytes_to_int, number_abbrev_to_int])
@pytest.mark.parametrize("text", ["", "b", "1.5", "12kbb", "79kkb", "64p", "infkb", "nank", "²", None])
def test_other_text_is_unsupported(convert, text):
    with pytest.raises(ValueError, match=r"^Unsupported value/suffix"):
        convert(text)


def test_waiting_ends_one_interval_after_the_file_appears(tmp_path, monkeypatch):
    pauses = []

    def pause(seconds):
        pauses.append(seconds)
        if len(pauses) == 2:
            (tmp_path / "done").touch()

    monkeypatch.setattr(streaming, "pause", pause)
    streaming.wait_for_file_to_exist(tmp_path / "done", 5, 3600, "late")
    assert pauses == [5, 5, 5]


def test_waiting_in_vain_raises_the_callers_message(tmp_path):
    with pytest.raises(RuntimeError, match=r"^Rank 0 is late.*never"):
        streaming.wait_for_file_to_exist(tmp_path / "never", 0.001, 0.01, "Rank 0 is late")


async def test_waiting_in_a_thread_can_be_cancelled(tmp_path):
    loop = asyncio.get_running_loop()

    def wait():
        loop.call_soon_threadsafe(task.cancel)
        streaming.wait_for_file_to_exist(tmp_path / "never", 3600, 3600, "late")

    task = asyncio.ensure_future(run_in_thread(wait))
    with pytest.raises(asyncio.CancelledError):
        await task


def test_the_import_message_names_the_package_and_the_extra():
    message = streaming.get_import_exception_message("botocore", "cloud")
    assert "botocore" in message
    assert "cleanstop[cloud]" in message


@pytest.mark.parametrize("rank", ["0", "1"])
@pytest.mark.parametrize("initialised", [False, True])
def test_rank_0_cleans_and_then_all_ranks_meet(rank, initialised, monkeypatch):
    steps = []
    distributed = SimpleNamespace(
        is_available=lambda: True, is_initialized=lambda: initialised, barrier=lambda: steps.append("meet")
    )
    monkeypatch.setitem(sys.modules, "torch.distributed", distributed)
    monkeypatch.setattr(streaming, "remove_stale", lambda: steps.append("clean"))
    monkeypatch.setenv("LOCAL_RANK", rank)
    streaming.clean_stale_shared_memory()
    assert steps == ["clean"] * (rank == "0") + ["meet"] * initialised


@pytest.mark.parametrize("form", ["root", "list", "keywords"])
def test_merge_index_blocks_until_the_index_is_written(form, tmp_path):
    indexes = [tmp_path / name / "index.json" for name in ("2", "10")]
    for index in indexes:
        index.parent.mkdir()
        shard = {"raw_data": {"basename": "shard.mds", "bytes": 0, "hashes": {}}, "zip_data": None}
        index.with_name("shard.mds").touch()
        index.write_text(json.dumps({"version": 2, "shards": [shard]}))
    urls, out = list(map(str, indexes)), str(tmp_path)
    if form == "keywords":
        streaming.merge_index(index_file_urls=urls, out=out, keep_local=True, download_timeout=60)
    else:
        streaming.merge_index(*([out] if form == "root" else [urls, out]))
    shards = json.loads((tmp_path / "index.json").read_text())["shards"]
    assert [shard["raw_data"]["basename"] for shard in shards] == ["2/shard.mds", "10/shard.mds"]

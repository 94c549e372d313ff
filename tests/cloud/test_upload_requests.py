"""What an upload asks of a bucket, beyond the files themselves."""

import base64
import hashlib

import pytest
from support.cloud import MIB, folder_of, large
from support.cloud_servers import on_each_s3_server

from cleanstop import retrying, upload

MANY = {f"part {number % 2}/{number}+é.txt": b"%03d" % number for number in range(20)}
FIRST, SECOND, THIRD = list(MANY)[:3]


def keys(requests):
    return sorted(each.key.removeprefix("set/") for each in requests)


@on_each_s3_server
async def test_one_listing_answers_for_new_files_and_for_those_of_another_size(bucket, proxy, via, tmp_path):
    bucket.put(f"set/{FIRST}", b"longer than ours")
    bucket.put(f"set/{SECOND}", b"odd")
    report = await upload(folder_of(tmp_path, MANY), bucket.url("set"), **via)
    assert (len(report.done), len(proxy.of("list")), keys(proxy.of("head"))) == (len(MANY), 1, [SECOND])
    assert {name: bucket.get(f"set/{name}") for name in MANY} == MANY

    (tmp_path / THIRD).write_bytes(b"new")
    proxy.seen.clear()
    await upload(tmp_path, bucket.url("set"), **via)
    assert keys(proxy.of("put")) == [THIRD]


@pytest.mark.parametrize(("if_exists", "status"), [("skip", "skipped"), ("error", "failed")])
@on_each_s3_server
async def test_a_listing_answers_for_every_file_where_none_is_replaced(bucket, proxy, via, tmp_path, if_exists, status):
    bucket.put(f"set/{FIRST}", b"odd")
    report = await upload(folder_of(tmp_path, MANY), bucket.url("set"), if_exists=if_exists, errors="continue", **via)
    assert (len(getattr(report, status)), len(report.done), proxy.of("head")) == (1, len(MANY) - 1, [])
    assert bucket.get(f"set/{FIRST}") == b"odd"


async def test_an_object_that_came_after_the_listing_is_not_replaced(bucket, proxy, via, tmp_path):
    last = max(MANY)
    proxy.script("put", lambda _: bucket.put(f"set/{last}", b"a rival's"))
    report = await upload(folder_of(tmp_path, MANY), bucket.url("set"), if_exists="skip", concurrency=1, **via)
    assert (len(report.skipped), bucket.get(f"set/{last}")) == (1, b"a rival's")


@pytest.mark.parametrize("status", [403, 503])
async def test_without_a_listing_each_file_is_asked_about(bucket, proxy, via, tmp_path, status):
    await upload(folder_of(tmp_path, MANY), bucket.url("set"), **via)
    proxy.seen.clear()
    proxy.script("list", *[status] * 3)
    via["retry"] = retrying(on=Exception, attempts=3, wait=0)
    report = await upload(tmp_path, bucket.url("set"), **via)
    assert (len(report.skipped), len(proxy.of("list"))) == (len(MANY), 1)


@pytest.mark.parametrize("s3_port", ["minio"], indirect=True)
async def test_a_few_files_that_join_many_do_not_list_them_all(bucket, proxy, via, tmp_path):
    folder = folder_of(tmp_path, MANY)
    await upload(folder, bucket.url("set"), **via)
    for number in range(1001):
        bucket.put(f"set/a/{number}", b"")
    proxy.seen.clear()
    assert len((await upload(folder, bucket.url("set"), **via)).skipped) == len(MANY)
    assert len(proxy.of("list")) == 1


@pytest.mark.parametrize("size", [0, 100, MIB, MIB + 1, 8 * MIB])
@on_each_s3_server
async def test_one_hash_is_the_metadata_the_signature_and_the_checksum(bucket, proxy, via, tmp_path, size):
    content = large()[:size]
    digest = hashlib.sha256(content).digest()
    await upload(folder_of(tmp_path, {"a": content}), bucket.url(), **via)
    (put,) = proxy.of("put")
    assert put.headers["x-amz-meta-sha256"] == put.headers["x-amz-content-sha256"] == digest.hex()
    assert (base64.b64decode(put.headers["x-amz-checksum-sha256"]), bucket.get("a")) == (digest, content)

"""Small files are committed in batches, and each keeps the promises of a lone one."""

import asyncio
import errno
import os
import re
import shutil
import stat
import subprocess
import sys

import pytest
from support import open_files
from support.ingestion import chunks_of, contents, sha256

from cleanstop import IngestError, Source, ingest, ingesting
from cleanstop._disk import system

FILES = {f"{number:03}": b"file %03d" % number for number in range(200)}

PROGRAM = """
import resource, sys
from cleanstop import Source, sync
from cleanstop._disk import system

async def content(offset):
    yield b"new"

folder, disk, limit = sys.argv[1:]
system.little_to_sync = lambda fd: disk == "quiet"
resource.setrlimit(resource.RLIMIT_NOFILE, (int(limit), int(limit)))
report = sync.ingest([Source.from_stream(content, f"{n:03}") for n in range(200)], folder, if_exists="overwrite")
assert len(report.done) == 200
"""


def sources():
    return [Source.from_stream(chunks_of(content), name) for name, content in FILES.items()]


@pytest.fixture
def one_by_one(monkeypatch):
    """As on a filesystem that no one call can sync."""
    monkeypatch.setattr(system, "can_sync_filesystem", lambda fd: False)


def system_calls(log):
    """Each call's start and end, in order, as (is_end, thread, name, text)."""
    begun = {}
    for line in log.splitlines():
        thread, text = line.split(maxsplit=1)
        if not text.startswith("<..."):
            begun[thread] = text
            yield False, thread, text.partition("(")[0], text
        if not text.endswith("<unfinished ...>"):
            yield True, thread, begun[thread].partition("(")[0], begun[thread]


@pytest.mark.skipif(not (shutil.which("strace") and system.O_TMPFILE), reason="it needs strace and Linux")
@pytest.mark.parametrize(("disk", "replaces"), [("quiet", False), ("busy", False), ("quiet", True)])
def test_no_file_gets_a_name_before_its_sync(tmp_path, disk, replaces):
    folder, log = tmp_path / "out", tmp_path / "log"
    folder.mkdir()
    for name in FILES if replaces else ():
        (folder / name).write_bytes(b"old")
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", log, "--signal=none"]
    strace.append("--trace=pwrite64,fchmod,fsync,syncfs,linkat")
    subprocess.run([*strace, sys.executable, "-c", PROGRAM, folder, disk, "1024"], check=True)

    unsynced, covered = set(), {}
    named = largest_batch = 0
    for is_end, thread, name, text in system_calls(log.read_text()):
        fd = re.search(r"/proc/self/fd/(\d+)" if name == "linkat" else r"\((\d+)", text)[1]
        if name in ("pwrite64", "fchmod") and is_end:
            unsynced.add(fd)
            largest_batch = max(largest_batch, len(unsynced))
        elif name in ("fsync", "syncfs") and not is_end:
            covered[thread] = set(unsynced) if name == "syncfs" else {fd}
        elif name in ("fsync", "syncfs"):
            unsynced -= covered.pop(thread)
        elif name == "linkat" and not is_end:
            assert fd not in unsynced, text
            named += 1
    assert named >= len(FILES)
    assert largest_batch > 16  # the default concurrency
    assert contents(folder) == dict.fromkeys(FILES, b"new")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such limit")
def test_a_batch_keeps_within_a_low_limit_on_descriptors(tmp_path):
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path, "busy", "32"], check=True)
    assert len(contents(tmp_path)) == len(FILES)


@pytest.mark.skipif(not system.O_TMPFILE, reason="it refuses unnamed files")
async def test_a_batch_gives_way_when_the_program_takes_most_descriptors(tmp_path, monkeypatch):
    refused = []
    real_open = os.open

    def open_one_of_twenty(path, flags, *args, **kwargs):
        if flags & os.O_RDWR and len(open_files(tmp_path)) >= 20:
            refused.append(path)
            raise OSError(errno.EMFILE, "Too many open files")
        return real_open(path, flags, *args, **kwargs)

    monkeypatch.setattr(os, "open", open_one_of_twenty)
    await ingest(sources(), tmp_path)
    assert contents(tmp_path) == FILES
    assert refused


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps the record on the file")
async def test_no_file_has_its_name_without_its_record(tmp_path, disk_faults, naming):
    seen = []
    disk_faults.after("rename", lambda call: seen.append(os.listxattr(call.args[1])))
    await ingest(sources()[:20], tmp_path)
    assert len(seen) >= 20
    assert all("user.cleanstop" in names for names in seen)


async def test_a_cancellation_discards_what_has_no_name_yet(tmp_path, disk_faults, one_by_one):
    loop = asyncio.get_running_loop()
    reports = []

    async def work():
        async with ingesting(sources(), tmp_path) as run:
            reports.append(run.report)
            await run.wait()

    def cancel_in_a_large_batch(call):
        if len(open_files(tmp_path)) > 32 and not task.cancelling():
            loop.call_soon_threadsafe(lambda: task.cancelling() or task.cancel())

    disk_faults.before("sync", cancel_in_a_large_batch)
    task = asyncio.create_task(work())
    with pytest.raises(asyncio.CancelledError):
        await task
    done = [result.path.name for result in reports[0].done]
    assert contents(tmp_path) == {name: FILES[name] for name in done}
    assert len(done) < len(FILES)
    assert open_files(tmp_path) == []


@pytest.mark.skipif(os.name == "nt", reason="it reads at an offset")
async def test_a_failed_sync_is_that_of_one_file(tmp_path, disk_faults, monkeypatch):
    def is_the_one(call):
        return stat.S_ISREG(os.fstat(call.args[0]).st_mode) and os.pread(call.args[0], 8, 0) == FILES["100"]

    monkeypatch.setattr(system, "sync_filesystem", lambda fd: False)
    disk_faults.fail("sync", lambda call: OSError(errno.EIO, "I/O error"), when=is_the_one)
    report = await ingest(sources(), tmp_path, errors="continue")
    (failed,) = report.failed
    assert "syncing the file" in str(failed.error)
    assert contents(tmp_path) == {name: content for name, content in FILES.items() if name != "100"}


async def test_wrong_bytes_in_a_batch_are_fetched_again(tmp_path, server):
    for name, content in FILES.items():
        server.put(name, content if int(name) % 5 else b"damaged!")
    listed = [Source(server.url(name), checksum=sha256(content)) for name, content in FILES.items()]
    report = await ingest(listed, tmp_path, errors="continue", concurrency=4)
    assert [result.attempts for result in report.failed] == [2] * 40
    assert contents(tmp_path) == {name: content for name, content in FILES.items() if int(name) % 5}


async def test_a_failure_keeps_the_files_that_waited_for_their_commit(tmp_path):
    async def broken(offset):
        raise ValueError("broken")
        yield b""

    with pytest.raises(IngestError, match="broken"):
        await ingest([*sources(), Source.from_stream(broken, "last")], tmp_path, concurrency=2)
    assert len(contents(tmp_path)) >= len(FILES) - 1


async def test_a_mode_that_changes_while_a_file_waits_is_kept(tmp_path, disk_faults):
    if os.name == "nt":
        pytest.skip("Windows has no modes")
    (path := tmp_path / "000").write_bytes(b"old")
    path.chmod(0o644)
    disk_faults.after("sync", lambda call: path.read_bytes() == b"old" and path.chmod(0o600))
    await ingest(sources()[:1], tmp_path, if_exists="overwrite")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (FILES["000"], 0o600)

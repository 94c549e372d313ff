"""What real processes leave when they die, and what `sweep` makes of it."""

import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import contextmanager
from datetime import timedelta

import pytest
import support.disk
from support import names_under
from support.leaks import TEMP_NAME

from cleanstop import sweep, sync, temp_file

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals, links or fork")

PRELUDE = f"""
import asyncio, os, runpy, signal, sys, time
from cleanstop import atomic_dir, atomic_write, run_in_thread, temp_dir, temp_file

disk_faults = runpy.run_path({support.disk.__file__!r})["Disk"]()

def halt(*args):
    print("ready", flush=True)
    sys.stdin.read()

def halt_at(operation, name=None):
    disk_faults.before(operation, lambda call: name in (None, call.name) and halt())

async def main():
"""


@contextmanager
def child(folder, body):
    """Runs `body` until it says "ready", and kills it when the block ends."""
    script = PRELUDE + textwrap.indent(textwrap.dedent(body), "    ") + "\nasyncio.run(main())"
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + script
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], cwd=folder, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n", process.stderr.read()
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def dead():
    code = "from cleanstop import sync\nwith sync.temp_dir() as folder: print(folder.name)"
    return TEMP_NAME.match(subprocess.check_output([sys.executable, "-c", code], text=True))["owner"]


@pytest.fixture(scope="module")
def alive():
    with sync.temp_dir() as folder:
        return TEMP_NAME.match(folder.name)["owner"]


async def test_kill_9_leaves_nothing_that_sweep_cannot_remove(tmp_path, naming):
    (tmp_path / "a").write_bytes(b"old")
    body = f"""
        if {naming == "named"}:
            disk_faults.without_unnamed_files()
        async with atomic_write("a") as f:
            await f.write(bytes(1 << 20))
            halt()
    """
    with child(tmp_path, body):
        assert await sweep(tmp_path) == []
    assert len(names_under(tmp_path)) == (1 if naming == "unnamed" else 2)
    await sweep(tmp_path)
    assert (names_under(tmp_path), (tmp_path / "a").read_bytes()) == (["a"], b"old")


@pytest.mark.parametrize(
    ("stop_at", "survivor"),
    [(("rename", "exchange"), "old"), (("remove",), "new")],
    ids=["exchange", "remove"],
)
async def test_kill_9_while_a_folder_is_replaced_leaves_the_old_or_the_new(tmp_path, replacing, stop_at, survivor):
    (tmp_path / "d" / "old").mkdir(parents=True)
    body = f"""
        if {replacing == "set aside"}:
            disk_faults.without_exchange()
        halt_at(*{stop_at})
        async with atomic_dir("d", overwrite=True) as folder:
            (folder / "new").touch()
    """
    with child(tmp_path, body):
        pass
    assert names_under(tmp_path / "d") == [survivor]
    assert await sweep(tmp_path)
    assert names_under(tmp_path) == ["d", f"d/{survivor}"]


SET_ASIDE = """
    disk_faults.without_exchange()
    halt_at(*{})
    async with atomic_dir("d", overwrite=True):
        pass
"""


async def test_sweep_puts_back_a_folder_that_was_set_aside(tmp_path):
    (tmp_path / "d" / "old").mkdir(parents=True)
    with child(tmp_path, SET_ASIDE.format(("rename", "rename_new"))):
        assert not (tmp_path / "d").exists()
    await sweep(tmp_path)
    assert names_under(tmp_path) == ["d", "d/old"]


async def test_sweep_never_puts_back_a_folder_whose_removal_had_begun(tmp_path):
    (tmp_path / "d" / "old").mkdir(parents=True)
    with child(tmp_path, SET_ASIDE.format(["remove"])):
        (tmp_path / "d").rmdir()
    await sweep(tmp_path)
    assert names_under(tmp_path) == []


@posix
def test_after_a_third_ctrl_c_the_exit_hook_waits_for_the_thread_and_cleans_up(tmp_path):
    body = """
        import atexit

        def stubborn(folder):
            halt()
            (folder / "late").touch()
            print("wrote", flush=True)

        async def announce_closing():
            try:
                await asyncio.Event().wait()
            finally:
                asyncio.get_running_loop().call_soon(os.write, 1, b"closing\\n")

        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        bystander = asyncio.create_task(announce_closing())

        def announce_cancelled():
            if task.cancelling():
                os.write(1, b"cancelled\\n")
            else:
                loop.call_later(0.001, announce_cancelled)

        async with temp_dir(dir=".") as folder, temp_file(dir="."):
            atexit.register(os.write, 1, b"exiting\\n")
            announce_cancelled()
            await run_in_thread(stubborn, folder)
    """
    with child(tmp_path, body) as process:
        for answer in ("cancelled\n", "closing\n", "exiting\n"):
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == answer
        assert len(names_under(tmp_path)) == 2
        assert process.communicate()[0] == "wrote\n"
    assert names_under(tmp_path) == []


@posix
def test_a_forked_child_cleans_up_its_own_files_and_not_its_parents(tmp_path):
    body = """
        import atexit, threading
        from cleanstop import sync

        async def own():
            async with atomic_write("child") as f:
                await f.write(b"x")

        async with temp_file(dir=".", suffix=".parent"):
            if (pid := os.fork()) == 0:
                (thread := threading.Thread(target=asyncio.run, args=[own()])).start()
                thread.join()
                (forgotten := sync.temp_dir(dir=".")).__enter__()
                atexit._run_exitfuncs()
                os._exit(0)
            os.waitpid(pid, 0)
            halt()
    """
    with child(tmp_path, body):
        assert [name[-6:] for name in names_under(tmp_path)] == ["parent", "child"]


async def test_only_a_dead_owners_files_go(tmp_path, dead):
    other_host = f"{int(dead[:8], 16) ^ 1:08x}{dead[8:]}"
    (sub := tmp_path / "sub").mkdir()
    gone = [sub / f".cleanstop-1-t-{dead}-0123456789ab.csv"]
    others = [f".cleanstop-1-t-{other_host}-0123456789ab", f".cleanstop-2-t-{dead}-0123456789ab", ".cleanstop-x"]
    for name in [*gone, *others, "x.tmp"]:
        (sub / name).touch()
    async with temp_file(dir=sub) as live:
        assert await sweep(tmp_path, dry_run=True) == gone
        assert gone[0].exists()
        assert await sweep(tmp_path) == gone
        assert names_under(sub) == sorted([*others, "x.tmp", live.path.name])


async def test_the_systems_temp_folder_is_swept_only_at_the_top(tmp_path, dead, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    name = f".cleanstop-1-t-{dead}-0123456789ab"
    (tmp_path / "sub" / name).mkdir(parents=True)
    (tmp_path / name).touch()
    assert await sweep() == [tmp_path / name]


@posix
async def test_sweep_follows_no_link(tmp_path, dead):
    name = f".cleanstop-1-a-{dead}-0123456789ab"
    (tmp_path / "outside" / name).mkdir(parents=True)
    (root := tmp_path / "root").mkdir()
    for link in (name, "link"):
        (root / link).symlink_to(tmp_path / "outside")
    assert await sweep(root) == [root / name]
    assert names_under(tmp_path / "outside") == [name]


async def test_kept_partials_go_only_when_asked_and_not_in_use(tmp_path, alive):
    idle, busy = (f".cleanstop-partial-1-{digit * 16}-0123456789ab" for digit in "01")
    in_use = [f"{busy}-{alive}", f"{busy}.record"]
    for name in [idle, f"{idle}.record", *in_use]:
        (tmp_path / name).touch()
    assert await sweep(tmp_path) == []
    await sweep(tmp_path, partials=True)
    assert names_under(tmp_path) == in_use


async def test_older_than_removes_only_idle_files_whose_owner_cannot_be_checked(tmp_path, dead, alive):
    elsewhere = f"{int(dead[:8], 16) ^ 1:08x}{dead[8:]}"
    old, fresh, busy = (tmp_path / f".cleanstop-1-t-{elsewhere}-0123456789a{digit}" for digit in "012")
    live, newer = tmp_path / f".cleanstop-1-t-{alive}-0123456789ab", tmp_path / ".cleanstop-2-x"
    partial = tmp_path / f".cleanstop-partial-1-{'0' * 16}-0123456789ab-{elsewhere}"
    (busy / "sub").mkdir(parents=True)
    for path in (old, fresh, live, newer, partial, busy / "sub" / "log"):
        path.touch()
    for path in (old, live, newer, partial, busy, busy / "sub"):
        os.utime(path, (1e9, 1e9))

    result = await sweep(tmp_path)
    assert result == []
    assert "older_than" in result.kept[old]

    result = await sweep(tmp_path, older_than=timedelta(hours=1))
    assert result == [old]
    reasons = {fresh: "less than 3,600 s", busy: "less than", live: "is running", newer: "format", partial: "resuming"}
    assert result.kept.keys() == reasons.keys()
    assert all(words in result.kept[path] for path, words in reasons.items())
    assert await sweep(tmp_path, older_than=3600, partials=True) == [partial]
    with pytest.raises(ValueError, match="older_than"):
        await sweep(tmp_path, older_than=-1)

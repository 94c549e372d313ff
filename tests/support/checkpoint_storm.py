"""Runs that save checkpoints until they are killed or the disk fails, and the checks of what each leaves.

It is a program, so that the process that forks has no threads. It prints its counts, or the promise that was broken.
"""

import errno
import importlib
import itertools
import json
import os
import random
import select
import shutil
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from cleanstop import CleanstopError, sync
from support.disk import Disk

KEEP = 2
OPERATIONS = ("write", "close", "sync", "sync folder", "rename", "remove")


def contents(step, life):
    """They differ between lives, so that a mix of two tries at one step shows."""
    return {"life": b"%8d" % life, "shards/0.bin": random.Random(f"{step} {life}").randbytes(20_000)}


def write(folder, step, life):
    (folder / "shards").mkdir()
    for name, data in contents(step, life).items():
        (folder / name).write_bytes(data)


def is_whole(folder, step):
    """Judged without the library."""
    try:
        expected = contents(step, int((folder / "life").read_bytes()))
        return (folder / "DONE").exists() and all((folder / name).read_bytes() == expected[name] for name in expected)
    except (OSError, ValueError):
        return False


def newest_whole(place):
    steps = {int(name[5:]): folder for folder in place.glob("step-*") if (name := folder.name)[5:].isdigit()}
    return next((step for step in sorted(steps, reverse=True) if is_whole(steps[step], step)), 0)


def count_entries(place, damaged=()):
    """Damaged checkpoints stay, where they are or set aside."""
    inside = (path.relative_to(place).parts for path in place.rglob("*"))
    return sum(parts[0] not in (".cleanstop-replaced", *damaged) for parts in inside)


class Storm:
    """One folder of checkpoints, and the lives of the processes that use it. `flaw` makes them careless on purpose."""

    def __init__(self, root, remote, flaw):
        self.local, self.remote, self.flaw = root / "local", root / "remote" if remote else None, flaw
        self.places = [self.local, self.remote] if remote else [self.local]
        self.life = self.saved = self.uploaded = 0
        self.counts = Counter()
        self.entries = None
        self.damaged = set()
        modules = self.live(saves=KEEP + 1, prepare=self._tell_modules_at_end)["modules"]
        for name in modules:  # once, and not in each victim
            importlib.import_module(name)
        self.entries = {place: count_entries(place) for place in self.places}

    def _tell_modules_at_end(self, disk, tell):
        return lambda: tell(
            "modules", [name for name in sys.modules if name.startswith(("cleanstop", "anyio", "asyncio"))]
        )

    def train(self, tell, saves, background):
        with sync.checkpoints(self.local, keep=KEEP, remote=self.remote) as run:
            found = run.latest()
            step, path = (found.step, found.path) if found else (0, None)
            if self.flaw == "trusting" and found:
                path = max(self.local.glob("step-*"))
                step = int(path.name[5:])
            tell("found", [step, not found or is_whole(path, step)])
            if self.flaw == "littering":
                (self.local / f"litter-{self.life}").touch()
            for step in range(step + 1, step + 1 + saves):  # noqa: B020
                with self._flaw_in_rotation():
                    if background:
                        run.save_later(step, lambda folder, step=step: write(folder, step, self.life))
                    else:
                        with run.save(step) as folder:
                            write(folder, step, self.life)
                        tell("saved", step)
        tell("saved", step)
        tell("left", step)

    @contextmanager
    def _flaw_in_rotation(self):
        if self.flaw == "hasty":
            for folder in self.local.glob("step-*"):
                shutil.rmtree(folder)
        yield

    def live(self, saves, background=False, prepare=None, kill_after=None):
        """Fork a victim, wait for its end and check the disk. Returns the last that it told under each name."""
        self.life += 1
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            self._be_victim(writer, saves, background, prepare)
        os.close(writer)
        with open(reader, "rb") as pipe:
            if kill_after is not None:
                select.select([pipe], [], [], 60)
                time.sleep(kill_after)
                os.kill(pid, signal.SIGKILL)
            told = dict(json.loads(line) for line in pipe if line.endswith(b"\n"))
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL), f"life {self.life} ended with status {status}"
        self.counts["kills"] += status != 0
        self.counts["errors"] += "error" in told
        assert "fault" in told or "error" not in told, f"life {self.life} failed with no fault: {told['error']}"
        self._check(told)
        return told

    def _be_victim(self, writer, saves, background, prepare):
        def tell(name, value):
            os.write(writer, json.dumps([name, value]).encode() + b"\n")

        try:
            signal.alarm(120)
            warnings.simplefilter("ignore")
            at_end = prepare and prepare(Disk(), tell)
            try:
                self.train(tell, saves, background)
            except (OSError, CleanstopError) as error:
                tell("error", repr(error))
            if at_end:
                at_end()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _check(self, told):
        where = f"life {self.life}, {told}"
        if "found" in told:
            step, whole = told["found"]
            assert whole, f"latest returned a damaged checkpoint: {where}"
            assert step >= self.saved, f"a finished save was lost, step {self.saved}: {where}"
        self.saved = max(self.saved, told.get("saved", 0))
        newest = [newest_whole(place) for place in self.places]
        assert max(newest) >= self.saved, f"a finished save was lost, step {self.saved}: {where}"
        if self.remote:
            due = max(self.uploaded, told.get("left", 0) if "left" in told and told["left"] > told["found"][0] else 0)
            assert newest[1] >= due, f"a finished upload was lost, step {due}: {where}"
            self.uploaded = newest[1]
        for place, usual in (self.entries or {}).items():
            # A life that is cut short may add to what the last ones left; one that ends well removes it all.
            most = usual if "left" in told and "fault" not in told else 6 * usual
            assert count_entries(place, self.damaged) <= most, (
                f"the disk grew: {where}, {sorted(map(str, place.rglob('*')))}"
            )

    def damage(self, rng):
        """Spoil the newest local checkpoint, if an older one is there to go back to."""
        whole = [folder for folder in sorted(self.local.glob("step-*")) if is_whole(folder, int(folder.name[5:]))]
        if len(whole) < 2:
            return
        data = (path := whole[-1] / "shards/0.bin").read_bytes()
        path.write_bytes(rng.choice([data[:-1], bytes([data[0] ^ 1]) + data[1:]]))
        self.saved = min(self.saved, max(map(newest_whole, self.places)))
        self.damaged.add(whole[-1].name)
        self.counts["damaged"] += 1

    def lose_disk(self):
        shutil.rmtree(self.local, ignore_errors=True)
        self.saved = self.uploaded
        self.counts["disks lost"] += 1


def at_operation(number, act, moments=("before",), named=False):
    """A `prepare` that calls `act()` at the file operation of that number."""

    def prepare(disk, tell):
        counter = itertools.count()

        def hook(call):
            if next(counter) == number:
                tell("fault", call.name)
                act()

        if named:
            disk.without_unnamed_files()
        for operation, moment in itertools.product(OPERATIONS, moments):
            getattr(disk, moment)(operation, hook)

    return prepare


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise OSError(errno.EIO, os.strerror(errno.EIO))


def kills(storm, count):
    """Half of the kills come at a random file operation, and half at a random time."""
    rng = random.Random(count)
    for turn in range(1, count + 1):
        background = rng.random() < 0.3
        if turn % 2:
            prepare = at_operation(rng.randrange(60), die, ("before", "after"), named=rng.random() < 0.5)
            storm.live(10**6, background, prepare)
        else:
            storm.live(10**6, background, kill_after=rng.uniform(0, 0.015))
        if turn % 10 == 0:
            storm.live(KEEP + 1)
            if storm.remote and rng.random() < 0.5:
                storm.lose_disk()
            else:
                storm.damage(rng)
    storm.live(KEEP + 1)


def faults(storm, stride):
    """Fail, and then die at, each file operation of a life in turn, or each `stride`th."""
    for act, background in [(fail, False), (die, False)] + [(fail, True)] * (not storm.remote):
        for number in itertools.count(0, stride):
            if "fault" not in storm.live(1, background, at_operation(number, act)):
                break
            storm.counts["faults"] += 1
            storm.live(1)


if __name__ == "__main__":
    root, kind, number, remote, flaw = sys.argv[1:]
    storm = Storm(Path(root), remote == "remote", flaw)
    {"kills": kills, "faults": faults}[kind](storm, int(number))
    print(json.dumps(storm.counts | Counter(steps=storm.saved)))

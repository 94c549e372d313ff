"""Two experiments share three scratch folders with an evaluator, a user, kills and outages, in a seeded order.

What each job may do is judged from the files alone, without the library. It is a program, so that the process that
forks has no threads. It prints its counts, or the promise that was broken.
"""

import importlib
import itertools
import json
import os
import pkgutil
import random
import shutil
import signal
import sys
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cleanstop import CleanstopError, sync
from support.checkpoint_storm import at_operation, die
from support.checkpoints import tree
from support.disk import Disk

KEEP, EVERY = 2, 7
RULES = {"keep": KEEP, "keep_every": EVERY, "best": ("loss", "min"), "signals": ()}
EXPERIMENTS = ("a", "b")
# Each switches a rule off, to show that the checks notice.
FLAWS = {
    "mixes runs": ("lineage.Membership.to_read", lambda self, *places: _first_run(*places)),
    "deletes changed ones": ("catalog.plain_change", lambda *_: None),
    "forgets milestones": ("retention.Retention._is_milestone", lambda *_: False),
    "skips old uploads": ("remote.Remote.needs", lambda self, local: local.step % EVERY != 0),
    "ignores rollbacks": ("layout.RunRecord.undoes", lambda *_: False),
}


def _first_run(here, there):
    return next((entry.run for entry in [*here, *there] if entry.run), None)


class Save(NamedTuple):
    """The content of a checkpoint's one file. `number` orders the saves."""

    number: int
    experiment: str
    step: int
    loss: float


def save_in(folder):
    with suppress(OSError, ValueError):
        if (folder / "DONE").exists():
            return Save(*json.loads((folder / "weights").read_bytes()))
    return None


def may_go(save, others, ever):
    """Whether the rules let it go from a place that holds `others`. `ever` has all that the job can have seen."""
    later = {other.step for other in others if other.number > save.number}
    is_beaten = any(other.loss < save.loss for other in ever)
    is_left = any(other.number > save.number and other.step <= save.step for other in ever)
    return save.step in later or (save.step % EVERY != 0 and len(later) >= KEEP and (is_beaten or is_left))


class World:
    def __init__(self, root, seed):
        self.root, self.rng = root, random.Random(seed)
        self.disks = [root / f"disk-{number}" for number in range(3)]
        self.remotes = {name: root / f"mount-{name}" / "run" for name in EXPERIMENTS}
        self.views = {name: root / f"evaluator-{name}" for name in EXPERIMENTS}
        self.places = [*self.disks, *self.remotes.values(), *self.views.values()]
        self.numbers = itertools.count()
        self.saves, self.undone = set(), set()
        self.users = {place: [] for place in self.places}  # the content of each folder that the user made or changed
        self.edited = set()  # each save, with the place
        self.owners = dict(zip(self.disks, EXPERIMENTS, strict=False))
        self.counts, self.history = Counter(), []

    def start(self):
        for remote in self.remotes.values():
            remote.parent.mkdir(parents=True)
        for disk, name in self.owners.items():
            told = self.job(partial(self._train, name, disk, self.plan(3), None))
        for module in told["modules"][0]:  # once, and not in each job
            importlib.import_module(module)

    def require(self, holds, promise, *details):
        assert holds, f"{promise}: {details}, after {self.history[-8:]}"

    # What is stored

    def readable(self, name, *places):
        found = (save_in(folder) for place in places for folder in place.glob("step-*"))
        return {save for save in found if save and save.experiment == name} - self.undone

    def untouched(self, place):
        folders = (folder for folder in sorted(place.glob("step-*")) if save_in(folder))
        users = self.users[place]
        return {folder: save_in(folder) for folder in folders if (folder.name, tree(folder)) not in users}

    def whole(self, place):
        return set(self.untouched(place).values())

    def check_place(self, place, before, new=()):
        after = self.whole(place)
        for save in {*before, *new} - after - self.undone:
            ours = {other for other in self.saves - self.undone if other.experiment == save.experiment}
            seen = ours & {*before, *after, *new} | {other for other in ours if other.number > save.number}
            self.require(may_go(save, after & ours, seen), "a checkpoint that is kept was lost", place.name, save)
        if place in self.remotes.values():
            self.require(before & self.undone <= after, "a rollback cost a checkpoint", place)
        self.check_users(place)

    def check_users(self, place):
        """A folder may have been set aside, with a number after its name if that was taken."""
        folders = [(folder.name.partition("~")[0], tree(folder)) for folder in place.rglob("step-*")]
        for name, content in self.users[place]:
            self.require((name, content) in folders, "something of the user's was deleted", place.name, name)

    def check_found(self, told, name, expected):
        for found in told.get("found", ()):
            self.require(found[1] == name, "a job resumed from another's weights", found)
            self.require(Save(*found) == expected, "latest gave the wrong checkpoint", found, expected)

    def check_uploads(self, name, disk):
        # An edit in the remote is noticed only when something is to be deleted in its favour.
        edited = {save for save, place in self.edited if place == self.remotes[name]}
        there = self.readable(name, self.remotes[name]) | edited - self.undone
        ours = {save for save in self.saves - self.undone if save.experiment == name}
        for save in self.whole(disk) - there - self.undone:
            seen = there | {other for other in ours if other.number > save.number}
            self.require(may_go(save, there, seen), "the remote lacks one after a clean end", save)

    # The jobs, each in a process of its own

    def job(self, work, kill_at=None):
        """Returns all that it told, by name."""
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            self._be_job(work, kill_at, writer)
        os.close(writer)
        told = {}
        with open(reader, "rb") as pipe:
            for name, value in map(json.loads, pipe):
                told.setdefault(name, []).append(value)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        self.require(status == 0 or "fault" in told, "a job crashed", status)
        self.counts["kills"] += status != 0
        self.saves |= {Save(*save) for save in told.get("saving", ())}
        return told

    def _be_job(self, work, kill_at, writer):
        def tell(name, value):
            os.write(writer, json.dumps([name, value]).encode() + b"\n")

        try:
            signal.alarm(120)
            warnings.simplefilter("ignore")
            if kill_at is not None:
                at_operation(kill_at, die, ("before", "after"))(Disk(), tell)
            try:
                work(tell)
                tell("modules", [name for name in sys.modules if name.startswith(("cleanstop", "anyio", "asyncio"))])
            except (OSError, CleanstopError) as error:
                tell("error", repr(error))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def plan(self, count):
        return [(next(self.numbers), self.rng.random()) for _ in range(count)]

    def _train(self, name, disk, plan, meanwhile, tell):
        with sync.checkpoints(disk, remote=self.remotes[name], **RULES) as run:
            if found := run.latest():
                tell("found", save_in(found.path))
            if meanwhile:
                meanwhile(tell)
            for step, (number, loss) in enumerate(plan, found.step + 1 if found else 1):
                tell("saving", save := Save(number, name, step, loss))
                with run.save(step, {"loss": loss}) as folder:
                    (folder / "weights").write_text(json.dumps(save))
                tell("saved", save)

    def _roll_back(self, name, disk, step, tell):
        with sync.checkpoints(disk, remote=self.remotes[name], **RULES) as run:
            tell("target", save_in(run.rollback(step).path))

    def _evaluate(self, name, tell):
        with sync.checkpoints(self.views[name], remote=self.remotes[name], read_only=True, **RULES) as run:
            tell("found", save_in(run.latest().path))
            if best := run.best():
                tell("best", save_in(best.path))

    def _unmount(self, name, tell=None):
        mount = self.remotes[name].parent
        mount.rename(self.root / "away")
        mount.touch()

    def _mount(self, name):
        self.remotes[name].parent.unlink()
        (self.root / "away").rename(self.remotes[name].parent)

    # What can happen

    def train(self, name, disk, trouble=None):
        remote = self.remotes[name]
        if self.owners.get(disk, name) != name and list(disk.glob("step-*")):
            return self.be_refused(name, disk)
        self.owners[disk] = name
        expected = max(self.readable(name, disk, remote))
        before = {place: self.whole(place) for place in (disk, remote)}
        meanwhile = None
        if trouble == "outage":
            meanwhile = partial(self._unmount, name)
        elif trouble == "rollback":
            meanwhile = partial(self._roll_back, name, self.root / "laptop", self.step_to_go_back_to(name))
        plan = self.plan(self.rng.randint(1, 4))
        kill_at = self.rng.randrange(40 * len(plan)) if trouble == "kill" else None
        told = self.job(partial(self._train, name, disk, plan, meanwhile), kill_at)
        if trouble == "outage":
            self._mount(name)
        if trouble == "rollback":
            shutil.rmtree(self.root / "laptop")
            self.undo(told)
        self.require(("error" in told) == (trouble in ("outage", "rollback")), "the wrong end", told.get("error"))
        self.check_found(told, name, expected)
        if trouble != "rollback":  # a job that has not heard of it counts what it undid
            self.check_place(disk, before[disk], [Save(*save) for save in told.get("saved", ())])
        self.check_place(remote, before[remote])
        self.check_users(disk)
        if "modules" in told:
            self.check_uploads(name, disk)

    def be_refused(self, name, disk):
        def stored():
            return [tree(folder) for place in self.places for folder in sorted(place.glob("step-*"))]

        before = stored()
        told = self.job(partial(self._train, name, disk, self.plan(1), None))
        self.check_found(told, name, None)
        self.require("error" in told and stored() == before, "two runs were mixed", told.get("error"))
        self.counts["refusals"] += 1
        self.wipe(name, disk)

    def step_to_go_back_to(self, name):
        return self.rng.choice(sorted(self.whole(self.remotes[name]) - self.undone)).step

    def undo(self, told):
        self.require("target" in told, "a rollback failed", told.get("error"))
        target = Save(*told["target"][0])
        ours = {save for save in self.saves if save.experiment == target.experiment}
        self.undone |= {save for save in ours if save.step > target.step or save.number > target.number}

    def roll_back(self, name, disk):
        if self.owners.get(disk, name) != name:
            self.wipe(name, disk)
        self.owners[disk] = name
        before = {place: self.whole(place) for place in (disk, self.remotes[name])}
        work = partial(self._roll_back, name, disk, self.step_to_go_back_to(name))
        told = self.job(work, self.rng.randrange(60))
        self.undo(self.job(work) if "fault" in told else told)
        for place, held in before.items():
            self.check_place(place, held)

    def evaluate(self, name, _):
        view, remote = self.views[name], self.remotes[name]
        expected, before = max(self.readable(name, view, remote)), tree(remote)
        told = self.job(partial(self._evaluate, name))
        self.require("error" not in told and tree(remote) == before, "the evaluator failed", told.get("error"))
        self.check_found(told, name, expected)
        self.require(not {Save(*best) for best in told.get("best", ())} & self.undone, "best gave an undone one")
        self.require(len(self.whole(view)) <= KEEP, "the evaluator's folder grew")
        self.check_users(view)

    def wipe(self, _, disk):
        """As a new machine, or as `rm -r *`, which leaves hidden files."""
        for path in list(disk.glob("step-*")) if self.rng.random() < 0.6 else [disk]:
            shutil.rmtree(path, ignore_errors=True)
        self.users[disk].clear()
        self.owners.pop(disk, None)

    def meddle(self, name, disk):
        place = self.rng.choice([disk, self.remotes[name], self.views[name]])
        folders = [folder for folder, save in self.untouched(place).items() if save not in self.undone]
        if len({save_in(folder) for folder in folders}) < 2:
            return
        folder = self.rng.choice(folders)
        act = self.rng.choice(["edit", "add", "copy"])
        self.history.append(f"{act} {folder.relative_to(self.root)}")
        if act == "copy":
            folder = shutil.copytree(folder, place / f"{folder.name[:13]}.{100 + next(self.numbers)}")
        else:
            self.edited.add((save_in(folder), place))
        if act == "edit":
            (folder / "weights").write_bytes(b"?" + (folder / "weights").read_bytes()[1:])
        if act == "add":
            (folder / "notes").write_text("mine")
        self.users[place].append((folder.name, tree(folder)))

    def turn(self):
        troubles = {trouble: partial(self.train, trouble=trouble) for trouble in ("kill", "outage", "rollback")}
        acts = {"train": self.train, "go back": self.roll_back, "evaluate": self.evaluate, **troubles}
        acts |= {"wipe": self.wipe, "meddle": self.meddle}
        act = self.rng.choice([*acts, "train", "train", "kill", "kill", "meddle", "meddle"])
        name = self.rng.choice(EXPERIMENTS)
        own = [disk for disk in self.disks if self.owners.get(disk, name) == name]
        disk = self.rng.choice([*self.disks, *own * 3])
        self.history.append(f"{act} {name} {disk.name}")
        self.counts[act] += 1
        acts[act](name, disk)


def switch_off(flaw):
    target, replacement = FLAWS[flaw]
    owner, _, name = f"cleanstop._checkpoints.{target}".rpartition(".")
    setattr(pkgutil.resolve_name(owner), name, replacement)


if __name__ == "__main__":
    root, seed, turns, *flaws = sys.argv[1:]
    world = World(Path(root), int(seed))
    world.start()
    for flaw in flaws:
        switch_off(flaw)
    for _ in range(int(turns)):
        world.turn()
    print(json.dumps(world.counts))

"""Several users' fetches, edits, source changes, outages and cancellations on one cache, against a simple model."""

import asyncio
import random
from collections import defaultdict
from contextlib import suppress

import pytest
from support import scaled
from support.ingestion import QUICK, contents

from cleanstop import Cache, ingest
from cleanstop.testing import Fault

USERS = ["ann", "bob", "eve"]  # the server does not know eve
NAMES = ["a.csv", "b.csv"]
FOLDERS = ["shared", "other"]
DATE = "Wed, 21 Oct 2015 07:28:00 GMT"


class World:
    """The model: what the server gives each user now, what it ever gave them, and what they wrote themselves."""

    def __init__(self, server, folder, rng):
        self.server = server
        self.folder = folder
        self.rng = rng
        self.cache = Cache(folder / "cache", max_size=rng.choice([None, 5000]))
        self.current = {}
        self.history = defaultdict(list)
        self.edits = []
        self.trouble = None
        self.cancel = None
        self.clock = 0
        for name in NAMES:
            server.put(name, b"")
            server.always(name, self.answer)
            self.change(name)

    def answer(self, request):
        user = request.headers.get("authorization")
        if self.cancel is not None:
            self.cancel()
        if self.trouble is not None:
            return self.trouble
        if (user, request.name) not in self.current:
            return Fault(status=401)
        # As many servers do, it makes the ETag of the time and size, which are the same for all users.
        version = len(self.history[user, request.name])
        tag = {"ETag": f'W/"{version}"'}
        if request.headers.get("if-none-match") == tag["ETag"]:
            return Fault(status=304, headers=tag)
        return Fault(body=self.current[user, request.name], headers=tag | {"Last-Modified": DATE})

    def change(self, name):
        self.clock += 1
        for user in USERS[:2]:
            self.current[user, name] = f"{user} {name} {self.clock:04}\n".encode() * 100
            self.history[user, name].append(self.current[user, name])

    def edit(self, folder, name):
        self.clock += 1
        path = self.folder / folder / name
        path.parent.mkdir(exist_ok=True)
        if path.exists() and path.read_bytes() in self.edits:
            self.edits.remove(path.read_bytes())  # the user overwrites it, not we
        self.edits.append(f"own a.csv {self.clock:04}\n".encode() * 100)
        path.write_bytes(self.edits[-1])

    async def fetch(self, user, folder, how):
        self.trouble = {"busy": Fault(status=503), "away": Fault(drop=True)}.get(how)
        before = contents(self.folder / folder)
        cache = self.rng.choice([self.cache, self.cache, None])
        task = asyncio.create_task(
            ingest(
                NAMES,
                self.folder / folder,
                base_url=self.server.url(),
                headers={"Authorization": user},
                cache=cache,
                retry=QUICK.replace(attempts=2),
                durable=False,
                errors="continue",
            )
        )
        if how == "cancelled":
            self.cancel = lambda: task.get_loop().call_soon_threadsafe(task.cancel)
        report = None
        with suppress(asyncio.CancelledError):
            report = await task
        self.cancel = None

        after = contents(self.folder / folder)
        delivered = {result.path.name for result in report.done + report.skipped} if report else set()
        if how == "plain":
            assert delivered == (set() if user == "eve" else set(NAMES))
        assert not (how == "busy" and delivered)
        for name in NAMES:
            own = self.history[user, name]
            if name in delivered and how == "away":
                assert after[name] in own
                assert before.get(name) not in own or own.index(after[name]) >= own.index(before[name])
            elif name in delivered:
                assert after[name] == self.current[user, name]
            else:
                assert after.get(name) in (before.get(name), self.current.get((user, name), before.get(name)))

    def check(self):
        found = {name: data for folder in FOLDERS for name, data in contents(self.folder / folder).items()}
        everything = [data for folder in FOLDERS for data in contents(self.folder / folder).values()]
        assert all(edit in everything for edit in self.edits)
        for name, data in found.items():
            assert name in NAMES or (name.startswith(".cleanstop-replaced/") and data in self.edits)


@pytest.mark.parametrize("seed", range(4))
async def test_nobody_gets_anothers_bytes_or_old_ones_and_no_edit_is_lost(server, tmp_path, seed):
    rng = random.Random(seed)
    world = World(server, tmp_path, rng)
    for _ in range(scaled(300)):
        action = rng.choice(["change", "edit", "plain", "plain", "plain", "busy", "away", "away", "cancelled"])
        if action == "change":
            world.change(rng.choice(NAMES))
        elif action == "edit":
            world.edit(rng.choice(FOLDERS), rng.choice(NAMES))
        else:
            await world.fetch(rng.choice(USERS), rng.choice(FOLDERS), action)
        world.check()

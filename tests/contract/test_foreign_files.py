"""A user's files, links and modes in a destination survive, and two logins never see each other's bytes."""

import itertools
import os
from contextlib import suppress

import pytest
from contract import loop
from contract.cases import cases, each_pair, on_their_loops
from contract.scene import CONTENT
from contract.table import CHECKPOINTS, FILES, TRANSFERS
from support.platforms import WINDOWS

from cleanstop import CleanstopError

MINE = b"the user's own work"
# Their caller names each file that they write.
NAMING = ("upload", "shard_writer", "ShardWriter")


def outputs(row, scene):
    """Run the row, and give the names that it made, by the place that it was told to write at."""
    inputs = []
    for maker in ("file", "tree"):
        make = getattr(scene, maker)
        setattr(scene, maker, lambda *args, make=make: inputs.append(make(*args)) or inputs[-1])
    loop.run("plain" if row.blocking else "asyncio", lambda: row.run(scene))
    places = [path for path in scene.folder.iterdir() if path not in inputs and path.name.isdigit()]
    return {place.name: [path.relative_to(scene.folder) for path in files_in(place)] for place in places}


def files_in(place):
    return [path for path in [place, *place.rglob("*")] if path.is_file() and not path.is_symlink()]


@pytest.mark.skipif(WINDOWS, reason="POSIX modes and links")
@cases("row, loop_name", on_their_loops([*TRANSFERS, *FILES, *CHECKPOINTS]), each_pair)
def test_what_is_in_the_destination_survives(scene_for, row, loop_name):
    made = outputs(row, scene_for(row))
    scene = scene_for(row)
    precious = {}
    replaceable = []
    links = []

    def put(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(MINE + os.fsencode(path))
        path.chmod(0o600)
        return path.read_bytes()

    for place, names in made.items():
        if [str(name) for name in names] != [place]:
            precious[put(scene.folder / place / "notes.txt")] = scene.folder / place
            links.append(scene.folder / place / "latest")
            links[-1].symlink_to("notes.txt")
        for name in names:
            content = put(scene.folder / name)
            if str(name) == place or any(word in row.name for word in NAMING):
                replaceable.append(scene.folder / name)
            elif "cache" not in row.name.lower() and "snapshot" not in row.name:  # a cache's own files are ours
                precious[content] = scene.folder / place

    with suppress(CleanstopError, OSError):  # a refusal loses nothing
        loop.run(loop_name, lambda: row.run(scene))

    for content, place in precious.items():
        kept = [path for path in files_in(place) if path.read_bytes() == content]
        assert kept, f"lost: {content}"
        assert all(path.stat().st_mode & 0o077 == 0 for path in kept)
    assert all(os.readlink(link) == "notes.txt" for link in links)
    if not row.name.endswith(("move", "rename", "replace")):  # these give a file a new name, and it keeps its own mode
        assert all(path.stat().st_mode & 0o077 == 0 for path in replaceable)


FETCHING = [row for row in TRANSFERS if row.name.endswith(("download", "ingest", "ingesting", "Cache.open"))]
FETCHING = [row for row in FETCHING if "headers" in row.places and "bucket" not in row.label and "snap" not in row.name]


@cases("row, loop_name", on_their_loops(FETCHING), each_pair)
def test_two_logins_never_see_each_others_bytes(scene_for, row, loop_name):
    scene = scene_for(row)
    store = scene.store
    store.etag = 'W/"1"'  # their files have one size and one date too
    answer = store.answer
    copies = {}
    for user in (b"ann", b"bob"):

        def answer_as(*request, user=user):
            status, content = answer(*request)
            return status, content.replace(b"id,", user)

        store.answer = answer_as
        scene.keywords = lambda user=user: {"headers": {"Authorization": user.decode()}}
        scene._numbers = itertools.count(100)  # the same URLs and paths again
        loop.run(loop_name, lambda: row.run(scene))
        wanted = CONTENT.replace(b"id,", user)
        copies[user] = [path for path in files_in(scene.folder) if path.read_bytes() == wanted]

    assert len(copies[b"bob"]) == len(copies[b"ann"]) > 0

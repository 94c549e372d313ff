"""A marked secret reaches the origin that it is for, and no other origin, log, error or written file."""

import base64
import logging
import os
import traceback
from contextlib import suppress

import pytest
from contract import loop
from contract.cases import cases, on_their_loops
from contract.scene import Scene
from contract.store import serving
from contract.table import ROWS

from cleanstop import CleanstopError

MARK = "m4rk3d"
BASIC = base64.b64encode(f"me:{MARK}".encode()).decode()
# A transport returns a refusal as its reply, and the process's function makes its own request.
REMOTE = [row for row in ROWS if {"server", "commit"} & set(row.places) and not row.slow and "httpx" not in row.name]


def is_marked(text):
    return MARK in text or BASIC in text


class MarkedScene(Scene):
    """Each URL, header, key and token that it gives out holds the mark."""

    takes_headers = False

    @property
    def s3(self):
        return {"store_options": super().s3["store_options"] | {"secret_access_key": MARK, "session_token": MARK}}

    def url(self, *args):
        return super().url(*args).replace("//", f"//me:{MARK}@") + f"?token={MARK}"

    def new_url(self, name=""):
        return super().new_url(name).replace("//", f"//me:{MARK}@")

    def object(self):
        return super().url().replace(self.store.url, "s3://bucket")

    def repo(self):
        self._hub.token = f"hf_{MARK}"
        self._hub.lfs_from = 0  # so the storage host has every file
        return super().repo()

    def keywords(self):
        return {"headers": {"X-Own": MARK}} if self.takes_headers else {}

    def heard(self, other):
        """What the caller's own servers were sent, and what others were."""
        own, others = list(self.store.heard), list(other.heard)
        for request in self._hub.requests if "_hub" in vars(self) else ():
            (others if request.kind == "storage" else own).append(str(request))
        return "\n".join(own), "\n".join(others)


def written(folder):
    """The name, content and extended attributes of everything there."""
    for path in folder.rglob("*"):
        yield path.name
        with suppress(OSError):
            yield path.read_text("latin-1")
        with suppress(OSError, AttributeError):  # not every system has them
            yield from (repr(os.getxattr(path, name)) for name in os.listxattr(path))


@cases(
    "row, loop_name, outcome",
    [(*pair, outcome) for pair in on_their_loops(REMOTE) for outcome in ("moved", "refusal")],
    lambda row, loop_name, outcome: (row.pair, outcome),
)
def test_a_secret_stays_with_its_origin(tmp_path, disk_faults, caplog, capfd, monkeypatch, row, loop_name, outcome):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    caplog.set_level(logging.DEBUG, "cleanstop")
    scene = MarkedScene(tmp_path / "scene", disk_faults, blocking=row.blocking, place=outcome)
    scene.takes_headers = "headers" in row.places
    said = []

    async def main():
        if outcome == "moved":
            await row.run(scene)
            return
        with pytest.raises((CleanstopError, PermissionError)) as caught:
            await row.run(scene)
        said.extend([*traceback.format_exception(caught.value), repr(caught.value), repr(vars(caught.value))])

    try:
        with serving(lambda: None) as other:
            other.objects, other.refusal = scene.store.objects, scene.store.refusal
            scene.store.moved_to = other.url
            loop.run(loop_name, main)
    finally:
        scene.close()

    own, others = scene.heard(other)
    assert is_marked(own), "the secret was never used"
    assert not is_marked(others)
    assert not list(filter(is_marked, [*said, caplog.text, *capfd.readouterr()]))
    assert not list(filter(is_marked, written(tmp_path)))
    assert not is_marked(repr(scene.store.objects))

"""Every kind of temp file, cancelled at every point and at random instants."""

import os
import shutil
from types import SimpleNamespace

import pytest
from support import (
    LOOPS,
    assert_no_later_write,
    cancel_at_random,
    ctrl_c_at_random,
    ctrl_c_everywhere,
    names_under,
    on_every_loop,
    open_files,
    scaled,
)
from support.disk import threads_at_work

from cleanstop import TempManager, atomic_dir, atomic_path, atomic_write, run_in_thread, temp_dir, temp_file
from cleanstop.testing import cancel_everywhere

OLD = b"old"
HEAD, BODY = b"head", b"x" * (513 << 10)  # one write that is gathered, and one that is not
NEW = HEAD + BODY + HEAD


class Scene:
    """`run` tries to replace `out/data`; `check` judges what is left, and restores the old state."""

    def __init__(self, action, root, scratch):
        self.action, self.scratch = action, scratch
        self.out = root / "out"
        self.dest = self.out / "data"
        self.folders = {root, scratch}
        self.out.mkdir()
        self.dest.write_bytes(OLD)
        self.names = self.listing()
        self.file = self.temps = None
        self.outcomes = set()

    def listing(self):
        return {folder: names_under(folder) for folder in self.folders}

    async def run(self):
        self.file = SimpleNamespace(committed=False)
        await self.action(self)

    async def fill(self, file):
        self.file = file
        for chunk in (HEAD, BODY, HEAD):
            await file.write(chunk)

    async def check(self):
        assert not threads_at_work()
        assert self.listing() == self.names
        assert [path for folder in self.folders for path in open_files(folder)] == []
        assert self.temps is None or self.temps.used == 0
        content = self.dest.read_bytes()
        assert content in (OLD, NEW)
        if self.file is not None:
            assert self.file.committed == (content == NEW)
        await assert_no_later_write(self.out.parent, wait=0)
        if content == NEW:
            self.dest.write_bytes(OLD)
        self.outcomes.add(content)


async def writing(scene):
    async with atomic_write(scene.dest) as f:
        await scene.fill(f)


async def writing_text(scene):
    async with atomic_write(scene.dest, "w") as scene.file:
        await scene.file.writelines(chunk.decode() for chunk in (HEAD, BODY, HEAD))


async def writing_to_a_path(scene):
    scene.file = None
    async with atomic_path(scene.dest) as path:
        await run_in_thread(path.write_bytes, NEW)


async def replacing_a_folder(scene):
    scene.file = None
    async with atomic_dir(scene.out, overwrite=True) as folder:
        await run_in_thread((folder / "data").write_bytes, NEW)


async def scratch_file(scene):
    async with temp_file(dir=scene.scratch) as f:
        await scene.fill(f)
        await f.seek(0)
        assert await f.read(4) == HEAD


async def committing(scene):
    async with temp_file(dir=scene.scratch) as f:
        await scene.fill(f)
        await f.commit(scene.dest)


async def scratch_folder(scene):
    async with temp_dir(dir=scene.scratch) as folder:
        await run_in_thread(os.makedirs, folder / "a" / "b")
        await run_in_thread(shutil.copy, scene.dest, folder / "a")


async def managing(scene):
    async with TempManager(scene.scratch, quota="10MB") as scene.temps:
        async with scene.temps.file(keep=True) as f:
            await f.write(HEAD)
        async with scene.temps.directory() as folder, atomic_write(folder / "a", durable=False) as f:
            await f.write(HEAD)


SCENES = {
    "atomic_write": writing,
    "atomic_write of text, named": writing_text,
    "atomic_path": writing_to_a_path,
    "atomic_dir": replacing_a_folder,
    "atomic_dir, set aside": replacing_a_folder,
    "temp_file": scratch_file,
    "commit": committing,
    "commit across filesystems": committing,
    "temp_dir": scratch_folder,
    "TempManager": managing,
}


@pytest.fixture(params=SCENES)
def scene(request, tmp_path, disk_faults, small_disk):
    if "named" in request.param:
        disk_faults.without_unnamed_files()
    if "aside" in request.param:
        disk_faults.without_exchange()
    return Scene(SCENES[request.param], tmp_path, small_disk() if "across" in request.param else tmp_path)


@on_every_loop
async def test_a_cancellation_at_any_point_leaves_the_old_or_the_whole(scene):
    assert await cancel_everywhere(scene.run, scene.check) >= 4
    commits = scene.action not in (scratch_file, scratch_folder, managing)
    assert scene.outcomes == ({OLD, NEW} if commits else {OLD})


@pytest.mark.parametrize("loop_name", LOOPS)
def test_ctrl_c_at_any_point_leaves_the_old_or_the_whole(scene, loop_name):
    assert ctrl_c_everywhere(scene.run, scene.check, loop_name) >= 4


# The loops share each scene's 1,000 instants: 800 for the other ways, and 200 for Ctrl-C.
@on_every_loop
async def test_a_cancellation_at_any_instant_leaves_the_old_or_the_whole(scene, loop_name):
    trials = scaled(-(-800 // len(LOOPS)))
    assert await cancel_at_random(scene.run, scene.check, trials, seed=LOOPS.index(loop_name))


@pytest.mark.parametrize("loop_name", LOOPS)
def test_ctrl_c_at_any_instant_leaves_the_old_or_the_whole(scene, loop_name):
    assert ctrl_c_at_random(scene.run, scene.check, loop_name, -(-200 // len(LOOPS)), seed=LOOPS.index(loop_name))

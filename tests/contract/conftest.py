import itertools
import tempfile

import pytest

pytest.register_assert_rewrite("contract")

from contract.scene import Scene  # noqa: E402


@pytest.fixture
def scene_for(tmp_path, disk_faults, monkeypatch):
    """`scene_for(row, place)` gives a new scene, whose temp folder is also the system's."""
    scenes = []
    numbers = itertools.count()

    def make(row, place=None):
        scene = Scene(tmp_path / str(next(numbers)), disk_faults, blocking=row.blocking, place=place)
        scenes.append(scene)
        monkeypatch.setattr(tempfile, "tempdir", str(scene.temp))
        return scene

    yield make
    for scene in scenes:
        scene.close()

"""Each record arrives exactly once on a disk, however often the process is stopped."""

import os

from support import numbers_job, scaled
from support.pipelines import Folder, each_way_to_go_on, kill_in_turn, storm_api_export


@each_way_to_go_on
def test_a_writer_that_is_killed_at_each_file_operation_goes_on(victims, tmp_path, naming, earlier, way):
    def kill_at(number, dataset, count):
        return victims.run(numbers_job.__file__, dataset.url, count, die_at=(number, naming), **way)

    kill_in_turn(Folder(tmp_path), earlier, way, kill_at, stride=17 // scaled(17, by=17))


def test_the_api_export_gives_each_row_once_through_random_stops(victims, tmp_path):
    storm_api_export(victims, Folder(tmp_path))


def test_a_killed_writers_temp_file_in_a_shards_own_folder_is_removed(victims, tmp_path):
    job = {"count": 1, "pattern": "{}/data.txt"}
    assert victims.run(numbers_job.__file__, str(tmp_path), die_at=(0, "named"), **job) == "killed"
    assert os.listdir(tmp_path / "0")
    assert victims.run(numbers_job.__file__, str(tmp_path), **job) == "done"
    assert os.listdir(tmp_path / "0") == ["data.txt"]

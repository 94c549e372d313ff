import os
import re
import sys
import time

import pytest
from support import names_under

from cleanstop import sweep
from cleanstop._disk import leftovers

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def changed(field):
    fields = leftovers.stamp().split("_")
    fields[field] = f"{int(fields[field], 16) + 1:08x}"[-16:]
    return "_".join(fields)


def test_new_names_have_format_1():
    leftovers.forget(name := leftovers.new_path("", ".csv"))
    assert re.fullmatch(rf"\.cleanstop-1-t-[0-9a-f]{{8}}_[0-9a-f]{{8}}_{os.getpid()}_\w+-[0-9a-f]{{12}}\.csv", name)


def test_age_proves_nothing_about_a_live_owner_or_another_host():
    assert (leftovers.state(leftovers.stamp(), 0), leftovers.state(changed(0), 0)) == ("alive", "unknown")


@linux
def test_an_owner_whose_id_was_reused_is_dead():
    assert leftovers.state(changed(3), time.time()) == "dead"


@linux
def test_an_owner_from_another_boot_is_dead_unless_it_has_written_since():
    assert (leftovers.state(changed(1), 0), leftovers.state(changed(1), time.time())) == ("dead", "unknown")


async def test_a_literal_format_1_name_is_still_swept(tmp_path, monkeypatch):
    monkeypatch.setattr(leftovers, "stamp", lambda: "0a1b2c3d_4e5f6a7b_1_1")
    (path := tmp_path / ".cleanstop-1-t-0a1b2c3d_4e5f6a7b_999999996_1f4-0123456789ab.csv").touch()
    (tmp_path / ".cleanstop-1-a-0a1b2c3d_4e5f6a7b_999999996_1f4-0123456789ab" / "data").mkdir(parents=True)
    assert path in await sweep(tmp_path)
    assert names_under(tmp_path) == ["data"]

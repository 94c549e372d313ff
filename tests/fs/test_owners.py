import os
import re
import sys
import time

import pytest

from cleanstop.fs import _leftovers, _owners

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def changed(field):
    fields = _owners.stamp().split("_")
    fields[field] = f"{int(fields[field], 16) + 1:08x}"[-16:]
    return "_".join(fields)


def test_new_names_have_format_1():
    _leftovers.forget(name := _leftovers.new_path("", ".csv"))
    assert re.fullmatch(rf"\.cleanstop-1-t-[0-9a-f]{{8}}_[0-9a-f]{{8}}_{os.getpid()}_\w+-[0-9a-f]{{12}}\.csv", name)


def test_age_proves_nothing_about_a_live_owner_or_another_host():
    assert (_owners.state(_owners.stamp(), 0), _owners.state(changed(0), 0)) == ("alive", "unknown")


@linux
def test_an_owner_whose_id_was_reused_is_dead():
    assert _owners.state(changed(3), time.time()) == "dead"


@linux
def test_an_owner_from_another_boot_is_dead_unless_it_has_written_since():
    assert (_owners.state(changed(1), 0), _owners.state(changed(1), time.time())) == ("dead", "unknown")

"""Every public function and method has a row, or a reason to have none."""

import re
from pathlib import Path

from contract.table import IN_A_TEST_BED, NEVER_WAIT, ROWS

TESTS = Path(__file__).parents[1]


def public_callables():
    """Whether each is async, by name.

    `test_public_api.py` makes the list by introspection, and fails while it is out of date.
    """
    found = {}
    module = None
    for line in (TESTS / "public_api.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            module = line.strip("[]")
        function = re.match(r"(async )?([\w.]+)\(", line)
        if function and module.startswith("cleanstop") and module != "cleanstop.testing":
            found[f"{module}.{function[2]}".removeprefix("cleanstop.")] = bool(function[1])
    return found


def test_every_public_function_and_method_has_a_row():
    covered = {row.name for row in ROWS} | set(NEVER_WAIT) | set(IN_A_TEST_BED)
    missing = [
        name for name in public_callables() if name not in covered and name.rpartition(".")[0] not in IN_A_TEST_BED
    ]
    assert not missing, "add a row for each to tests/contract/table.py"


def test_the_table_names_only_what_is_public():
    assert {row.name for row in ROWS} | set(NEVER_WAIT) <= set(public_callables())


def test_nothing_async_is_excused():
    public = public_callables()
    assert not [name for name in NEVER_WAIT if public[name]]


def test_every_row_can_be_held_somewhere():
    assert not [str(row) for row in ROWS if not row.places]


def test_the_test_beds_have_the_tests_that_are_named():
    for test in IN_A_TEST_BED.values():
        path, name = test.split("::")
        assert f"def {name}(" in (TESTS / path).read_text(encoding="utf-8")

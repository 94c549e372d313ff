"""Turns rows into a test's parameters."""

from collections import defaultdict

import pytest
from support import LOOPS
from support.matrix import sampled
from support.platforms import WINE

from .scene import POLICY_HOOKS


def cases(names, combinations, each):
    """Like `parametrize`. Without `--exhaustive`, one combination runs for each value of `each(*combination)`."""

    def parametrize(test):
        groups = defaultdict(list)
        for combination in combinations:
            name = "-".join(getattr(value, "__name__", str(value)) for value in combination)
            if not (WINE and "trio" in name):
                groups[each(*combination)].append(pytest.param(*combination, id=name))
        chosen = [param for group in groups.values() for param in sampled(group, test.__name__ + group[0].id)]
        return pytest.mark.parametrize(names, chosen)(test)

    return parametrize


def each_row(row, *_):
    return row


def each_pair(row, *_):
    """A row and its twin take turns."""
    return row.pair


def each_place(row, place, *_):
    """A policy's three hooks take turns."""
    return row, "retry" if place in POLICY_HOOKS else place


def loops(row):
    return ["plain"] if row.blocking else LOOPS


def on_their_loops(rows):
    return [(row, loop_name) for row in rows for loop_name in loops(row)]

"""How much of the matrix a run takes: a sample by default, and all of it with `--full`."""

import inspect
import zlib
from collections import Counter, defaultdict

import pytest

from .disk import HAS_UNNAMED_FILES
from .platforms import WINE

# Parameters that say where a test runs, and not what it checks.
AXES = ("loop_name", "engine", "naming")

_AT_RANDOM = {"cancel_at_random", "ctrl_c_at_random", "scaled"}
_AT_EVERY_POINT = {"cancel_everywhere", "ctrl_c_everywhere"}
# With no disk or network in the way, trying every point takes milliseconds, so these folders do it on every loop.
_IN_MEMORY = {"core", "guards", "retry", "testing"}
_SHORTER = 5
_full = _exhaustive = False


def scaled(count, by=_SHORTER):
    """`count` with `--full`, and else divided `by`. For a storm's trials, and the bounds that follow from them."""
    return count if _full else -(-count // by)


def sampled(variants, case):
    """For matrices too large to run: one of `variants`, which the text `case` chooses, and another with `--full`."""
    if _exhaustive or not variants:
        return variants
    return [variants[(zlib.crc32(case.encode()) + _full) % len(variants)]]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run each test in every combination, with all its trials")
    parser.addoption("--exhaustive", action="store_true", help="run the contract in every combination")


def pytest_configure(config):
    global _full, _exhaustive
    _exhaustive = config.getoption("exhaustive")
    _full = config.getoption("full")
    config.addinivalue_line("markers", "storm: repeats its work many times; without --full, in one combination only")
    config.addinivalue_line("markers", "slow: takes a second or more, so `make test` leaves it to `make test-all`")


def pytest_itemcollected(item):
    function = inspect.unwrap(getattr(item, "function", None))
    signs = _AT_RANDOM if item.path.parent.name in _IN_MEMORY else _AT_RANDOM | _AT_EVERY_POINT
    if inspect.isfunction(function) and signs & _names_in(function.__code__):
        item.add_marker(pytest.mark.storm)


@pytest.hookimpl(trylast=True)  # after -k and -m, so that the sample is taken from what they chose
def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if not _cannot_be(item)]
    if not _full:
        kept = _sample(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def _names_in(code):
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if inspect.iscode(each)))


def _params(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _cannot_be(item):
    """No engine takes part when the client is the user's."""
    given = _params(item)
    return given.get("engine") == "fast" and given.get("get_any", "own") != "own"


def _skips_here(item):
    given = _params(item)
    return (WINE and given.get("loop_name") == "trio") or (given.get("naming") == "unnamed" and not HAS_UNNAMED_FILES)


def _sample(items):
    """Each case of a test in one combination, at which the cases take turns. The quickest run in them all."""
    kept, cases = set(), defaultdict(list)
    for item in items:
        if item.get_closest_marker("storm") or item.path.parent.name not in _IN_MEMORY:
            case = tuple((name, id(value)) for name, value in _params(item).items() if name not in AXES)
            cases[item.nodeid.partition("[")[0], case].append(item)
        else:
            kept.add(item)
    turns = Counter()
    for (function, _), combinations in cases.items():
        choices = [item for item in combinations if not _skips_here(item)] or combinations
        kept.add(choices[(zlib.crc32(function.encode()) + turns[function]) % len(choices)])
        turns[function] += 1
    return kept

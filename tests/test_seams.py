"""Tests of behaviour use public names, and the seams in `support`: `sizes`, `disk_faults` and `by_the_batch`."""

import ast
import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
# The seams, and the unit tests of private modules.
MAY_USE_INTERNALS = {
    "stores/test_allow_rules.py",
    "stores/test_http_cookies.py",
    "stores/test_http_engines.py",
    "stores/test_http_env.py",
    "stores/test_parsers.py",
    "cli/test_advice.py",
    "cli/test_sources.py",
    "cloud/test_azure.py",
    "cloud/test_credentials.py",
    "cloud/test_internals.py",
    "cloud/test_multipart.py",
    "compat/test_shared_memory.py",
    "core/test_errors.py",
    "core/test_redact.py",
    "core/test_task_state.py",
    "core/test_tasks.py",
    "core/test_threads.py",
    "core/test_units.py",
    "disk/test_batches.py",
    "disk/test_floor_readings.py",
    "disk/test_locks.py",
    "disk/test_owners.py",
    "disk/test_paths.py",
    "disk/test_signals.py",
    "disk/test_staging.py",
    "disk/test_tree_sync.py",
    "formats/test_archive_fuzz.py",
    "formats/test_codecs.py",
    "formats/test_decoding.py",
    "formats/test_extract.py",
    "formats/test_manifest.py",
    "formats/test_placeholders.py",
    "retry/test_inherit.py",
    "support/batches.py",
    "support/disk.py",
    "support/storms.py",
    "temp/test_batching.py",
    "test_layers.py",
    "test_public_api.py",
    "test_seams.py",
    "transfer/test_braces.py",
    "transfer/test_host_limit.py",
    "transfer/test_messages.py",
    "transfer/test_names.py",
    "transfer/test_plain.py",
    "transfer/test_progress_totals.py",
    "transfer/test_rerun.py",
    "transfer/test_stall_timer.py",
    "transfer/test_state.py",
}
PRIVATE = re.compile(r"cleanstop(\.\w+)*\._[a-z]")
IMPORT_IN_A_SCRIPT = re.compile(r"\b(?:from|import) (cleanstop[\w.]*)(?: import (\w+))?")


def dotted_names(source):
    """What `source` imports, reaches by attribute, patches by name, or has a child process import."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names):
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.Attribute():
                yield ast.unparse(node)
            case ast.Call(args=[ast.Constant(value=str(text)), *_]):
                yield text
            case ast.Constant(value=str(text)):
                yield from map(".".join, IMPORT_IN_A_SCRIPT.findall(text))


def uses_internals(source):
    return any(map(PRIVATE.match, dotted_names(source)))


def test_only_the_listed_files_use_private_modules():
    found = {path.relative_to(TESTS).as_posix() for path in TESTS.rglob("*.py") if uses_internals(path.read_bytes())}
    assert found - MAY_USE_INTERNALS == set(), "use public names or a seam; list only a private module's unit tests"
    assert MAY_USE_INTERNALS - found == set(), "take these off the list"


@pytest.mark.parametrize(
    "source",
    [
        "import cleanstop._core.sizes",
        "from cleanstop._disk import system",
        "from cleanstop.testing import _plugin",
        "cleanstop._core.sizes.BATCH = 1",
        "monkeypatch.setattr('cleanstop._core.sizes.BATCH', 1)",
        "SCRIPT = 'import os; from cleanstop import _cli'",
    ],
)
def test_each_way_to_reach_a_private_module_is_seen(source):
    assert uses_internals(source)

import inspect
import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("module", "entry_points"),
    [
        ("tenacity", ["BaseRetrying"]),
        ("stamina", ["retry"]),
        ("stamina.instrumentation", []),
        ("backoff", ["on_exception", "on_predicate"]),
    ],
)
def test_the_table_has_every_public_name_and_argument(module, entry_points):
    library = pytest.importorskip(module, reason=f"testbed: {module} is not installed")
    names = set(library.__all__)
    for entry_point in entry_points:
        parameters = inspect.signature(getattr(library, entry_point)).parameters.values()
        names |= {each.name for each in parameters if each.kind is not each.VAR_KEYWORD}
    section = PAGE.split(f"\n## {module.partition('.')[0]}\n")[1].split("\n## ")[0]
    first_column = " ".join(row.split("|")[1] for row in section.splitlines() if row.startswith("|"))
    assert names - set(re.findall(r"\w+", " ".join(re.findall("`(.*?)`", first_column)))) == set()

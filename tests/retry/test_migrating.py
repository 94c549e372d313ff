import inspect
import re
from pathlib import Path

import pytest

from cleanstop import retrying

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


def test_tenacitys_strategies_are_refused_when_the_policy_is_made():
    tenacity = pytest.importorskip("tenacity")

    class OwnWait(tenacity.wait.wait_base):
        def __call__(self, retry_state):
            return 1

    for argument, value in [
        ("wait", tenacity.wait_fixed(1) + tenacity.wait_random()),
        ("wait", OwnWait()),
        ("stop", tenacity.stop_after_attempt(3)),
        ("attempts", tenacity.stop_after_attempt(3)),
        ("on", (OSError, tenacity.retry_if_exception_type(KeyError))),
        ("until", tenacity.retry_if_result(bool)),
        ("on_retry", tenacity.before_sleep_log(None, 0)),
    ]:
        with pytest.raises(TypeError, match=f"{argument} cannot be tenacity's"):
            retrying(**{argument: value})
    with pytest.raises(TypeError, match="tenacity's stop_after_attempt"):
        retrying(tenacity.stop_after_attempt(3))


@pytest.mark.parametrize("decorator", [retrying, retrying(attempts=2)], ids=["bare", "policy"])
def test_a_class_cannot_be_decorated(decorator):
    with pytest.raises(TypeError, match="Decorate the methods"):

        @decorator
        class Client: ...

"""The examples in the source's docstrings."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import cleanstop

SOURCE = Path(cleanstop.__file__).parent
IN_TEST_BEDS = ("integrations/lightning.py", "integrations/ray.py", "integrations/torch.py")


def examples_in(name):
    for node in ast.walk(ast.parse((SOURCE / name).read_text(encoding="utf-8"))):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            blocks = re.findall(r"^ *```python\n(.*?)^ *```", ast.get_docstring(node) or "", re.M | re.S)
            yield from map(textwrap.dedent, blocks)


def files_with_examples():
    names = sorted(path.relative_to(SOURCE).as_posix() for path in SOURCE.rglob("*.py"))
    return [name for name in names if "```python" in (SOURCE / name).read_text(encoding="utf-8")]


async def run_example(code, names):
    result = eval(compile(code, "example", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.iscoroutine(result):
        await result

"""Compares every public name, signature, command and flag with ``public_api.txt``.

Public names are kept forever. After adding one, run ``python tests/test_public_api.py`` to write the file anew.
Annotations are left out, since each Python prints them differently.
"""

import ast
import dataclasses
import importlib.util
import inspect
import pkgutil
import textwrap
import types
import typing
from pathlib import Path

import click
import pytest

import cleanstop
from cleanstop._cli.group import cleanstop as cli
from cleanstop.testing import _plugin

PINNED = Path(__file__).with_name("public_api.txt")
NEEDS = {"cleanstop.integrations.fsspec": "fsspec", "cleanstop.integrations.otel": "opentelemetry"}
PROTOCOLS = {"__aenter__", "__aiter__", "__await__", "__call__", "__enter__", "__iter__"}

# Users hold these objects but never name their classes, so the classes may move and be renamed.
HANDED_OUT = {
    "async_binary_file": "_temp.files:AsyncBinaryFile",
    "async_text_file": "_temp.files:AsyncTextFile",
    "attempt": "_retry.block:Attempt",
    "breaker_statistics": "_guards.breaker:CircuitBreakerStatistics",
    "budget_statistics": "_retry.budget:RetryBudgetStatistics",
    "bulkhead_statistics": "_guards.bulkhead:BulkheadStatistics",
    "iterate_with_retry": "compat._resuming:Resuming",
    "limiter_statistics": "_guards.limiter:RateLimiterStatistics",
    "opening": "fs._async:Opening",
    "retry_block": "_retry.block:RetryBlock",
    "run": "_transfer.run:Run",
    "sync_binary_file": "_temp.handle:BinaryFile",
    "sync_text_file": "_temp.handle:TextFile",
    "timeout": "_guards.timeouts:Timeout",
}


def public_modules(package=cleanstop):
    yield package.__name__
    for found in pkgutil.iter_modules(package.__path__):
        name = f"{package.__name__}.{found.name}"
        if not found.name.startswith("_"):
            yield from public_modules(importlib.import_module(name)) if found.ispkg else [name]


class Text(str):
    __repr__ = str.__str__


def shown(value):
    if isinstance(value, set | frozenset):
        return Text("{" + ", ".join(sorted(map(repr, value))) + "}")
    return Text(value.__name__ if inspect.isroutine(value) or inspect.isclass(value) else repr(value))


def parameters(fn, *, method=False):
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else shown(each.default))
        for each in inspect.signature(fn).parameters.values()
    ]
    return str(inspect.Signature(bare[1:] if method else bare))


def function_lines(name, fn, *, method=False):
    # Overloads matter only where the function itself takes anything.
    forms = typing.get_overloads(fn) if parameters(fn).startswith("(*args") else []
    for form in forms or [fn]:
        yield f"{'async ' * inspect.iscoroutinefunction(fn)}{name}{parameters(form, method=method)}"


def own_classes(cls):
    return [each for each in cls.__mro__ if each.__module__.startswith("cleanstop.")]


def attributes(cls):
    """Those that the class's methods set on ``self``."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def member_lines(name, cls):
    members = {}
    for each in reversed(own_classes(cls)):
        fields = [field.name for field in dataclasses.fields(each)] if dataclasses.is_dataclass(each) else []
        members |= dict.fromkeys([*attributes(each), *fields]) | dict(vars(each))
    for key, value in sorted(members.items()):
        if key.startswith("_") and key not in PROTOCOLS:
            continue
        if inspect.isfunction(value) or isinstance(value, classmethod):
            yield from function_lines(f"{name}.{key}", getattr(value, "__func__", value), method=True)
        else:
            yield f"{name}.{key}"


def class_lines(name, cls):
    made = next((each.__init__ for each in own_classes(cls) if "__init__" in vars(each)), None)
    yield f"class {name}{parameters(made, method=True) if made else ''}"
    if issubclass(cls, BaseException):
        bases = [each.__name__ for each in cls.__mro__[1:-2] if each.__module__ == "builtins" or is_exported(each)]
        yield f"{name} is caught as {', '.join(bases)}"
    if not any(each.__module__.startswith("fsspec.") for each in cls.__mro__):  # its methods are fsspec's to change
        yield from member_lines(name, cls)


def is_exported(cls):
    return cls.__name__ in cleanstop.__all__


def module_lines(module):
    is_namespace = module.__name__ in ("cleanstop.compat", "cleanstop.integrations")
    for name in sorted(getattr(module, "__all__", ()) if is_namespace else module.__all__):
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield f"module {name}"
        elif inspect.isclass(value):
            yield from class_lines(name, value)
        elif callable(value):
            yield from function_lines(name, value)
        else:
            yield name


def handed_out_lines():
    for role, place in HANDED_OUT.items():
        module, name = place.split(":")
        yield from member_lines(role, getattr(importlib.import_module(f"cleanstop.{module}"), name))


def command_lines():
    context = click.Context(cli)
    commands = {f"cleanstop {name}": cli.get_command(context, name) for name in cli.list_commands(context)}
    for name, command in {"cleanstop": cli, **commands}.items():
        yield name
        for each in command.params:
            option = isinstance(each, click.Option)
            words = [name, "/".join(each.opts) if option else each.human_readable_name]
            if option and not each.is_flag:
                words.append("|".join(getattr(each.type, "choices", ["VALUE"])))
            words += ["(required)"] * each.required + ["(repeatable)"] * (each.multiple or each.nargs < 0)
            if type(each.default) in (str, int, float):
                words.append(f"(default {each.default})")
            yield " ".join(words)


def fixture_lines():
    for node in ast.parse(inspect.getsource(_plugin)).body:
        if any(ast.unparse(each).startswith("pytest.fixture") for each in getattr(node, "decorator_list", ())):
            yield node.name


OTHERS = {"objects handed out": handed_out_lines, "command line": command_lines, "pytest fixtures": fixture_lines}
SECTIONS = [*public_modules(), *OTHERS]


def load(name):
    if name != "cleanstop.integrations.ray":
        return importlib.import_module(name)
    # Ray has a test bed of its own, so this one is run without the imports that lead to it.
    tree = ast.parse(Path(importlib.util.find_spec(name).origin).read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if not (isinstance(node, ast.ImportFrom) and node.level)]
    module = types.ModuleType(name)
    exec(compile(tree, f"<{name}>", "exec"), vars(module))
    return module


def actual(section):
    return list(OTHERS[section]() if section in OTHERS else module_lines(load(section)))


def pinned():
    sections = [part.splitlines() for part in PINNED.read_text(encoding="utf-8").split("\n\n")]
    return {title.strip("[]"): lines for title, *lines in sections}


def test_the_public_modules_are_the_pinned_ones():
    assert list(pinned()) == SECTIONS


@pytest.mark.parametrize("section", SECTIONS)
def test_names_and_signatures_are_the_pinned_ones(section):
    if section in NEEDS:
        pytest.importorskip(NEEDS[section], reason=f"testbed: {NEEDS[section]} is not installed")
    assert actual(section) == pinned()[section], "if this only adds to the API, run: python tests/test_public_api.py"


if __name__ == "__main__":
    text = "\n\n".join("\n".join([f"[{section}]", *actual(section)]) for section in SECTIONS)
    PINNED.write_text(text + "\n", encoding="utf-8")

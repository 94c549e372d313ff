"""Compares every public name, signature, command and flag with ``public_api.txt``.

Public names are kept forever. After adding one, run ``python tests/test_public_api.py`` to write the file anew.
Annotations are left out, since each Python prints them differently.
"""

import ast
import dataclasses
import importlib.util
import inspect
import pickle
import pkgutil
import re
import subprocess
import sys
import textwrap
import traceback
import types
import typing
from pathlib import Path

import click
import pytest

import cleanstop
from cleanstop._cli.group import cleanstop as cli
from cleanstop.compat._retries import Resuming
from cleanstop.testing import _plugin

PINNED = Path(__file__).with_name("public_api.txt")
NEEDS = {"cleanstop.integrations.fsspec": "fsspec", "cleanstop.integrations.otel": "opentelemetry"}
TORCH = "cleanstop.integrations.torch"
PROTOCOLS = {"__aenter__", "__aiter__", "__await__", "__call__", "__enter__", "__iter__"}

# Users are handed these and never make them, so their constructors are private.
HANDED_OUT = {
    "AsyncBinaryFile",
    "AsyncTextFile",
    "Attempt",
    "BinaryFile",
    "BulkheadStatistics",
    "CircuitBreakerStatistics",
    "Opening",
    "PrefetchedFiles",
    "RateLimiterStatistics",
    "Reply",
    "RetryBlock",
    "SyncRetryBlock",
    "CheckpointRun",
    "RetryBudgetStatistics",
    "CachedFile",
    "Run",
    "ShardWriter",
    "TextFile",
    "Timeout",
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
    return [each for each in cls.__mro__ if each.__module__.partition(".")[0] == "cleanstop"]


def methods(cls):
    found = {key: getattr(value, "fget", getattr(value, "__func__", value)) for key, value in vars(cls).items()}
    return {key: value for key, value in found.items() if inspect.isfunction(value)}


def is_written_out(fn):
    """Not generated, as a dataclass's methods are."""
    return Path(inspect.unwrap(fn).__code__.co_filename).is_relative_to(Path(cleanstop.__file__).parent)


def attributes(cls):
    """Those that the class's methods set on ``self``."""
    sources = [textwrap.dedent(inspect.getsource(each)) for each in methods(cls).values() if is_written_out(each)]
    for node in ast.walk(ast.parse("\n".join(sources))):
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
    if name in HANDED_OUT:
        made = None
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
        elif inspect.isfunction(value):
            yield from function_lines(name, value)
        else:
            yield name


def handed_out_lines():
    # The drop-in modules have only the names of their originals.
    yield from member_lines("iterate_with_retry", Resuming)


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


def load_without_torch():
    """Importing torch takes seconds, so empty classes stand in for the two that are subclassed."""
    origin = importlib.util.find_spec(TORCH).origin
    tree = ast.parse(Path(origin).read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("from torch")]
    module = types.ModuleType(TORCH)
    module.__package__ = "cleanstop.integrations"
    vars(module).update({name: type(name, (), {}) for name in ("FileSystemReader", "FileSystemWriter")})
    exec(compile(tree, origin, "exec"), vars(module))
    return module


def load(name):
    if name == TORCH:
        return load_without_torch()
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


def exported(section):
    if section in NEEDS:
        pytest.importorskip(NEEDS[section], reason=f"testbed: {NEEDS[section]} is not installed")
    module = importlib.import_module(section)
    values = [getattr(module, name) for name in getattr(module, "__all__", ())]
    return [value for value in values if inspect.isfunction(value) or inspect.isclass(value)]


def signatures(value):
    """The functions through which users call `value`."""
    if inspect.isfunction(value):
        return [value, *typing.get_overloads(value)]
    called = PROTOCOLS | {"__anext__"} | (set() if value.__name__ in HANDED_OUT else {"__init__"})
    found = [(key, fn) for cls in own_classes(value) for key, fn in methods(cls).items() if is_written_out(fn)]
    return [form for key, fn in found if key in called or key[0] != "_" for form in signatures(fn)]


def classes_in(hint):
    if inspect.isclass(hint):
        yield hint
    for each in hint if isinstance(hint, list) else (typing.get_origin(hint), *typing.get_args(hint)):
        if each is not None:
            yield from classes_in(each)


def unexported_types(fn):
    """Our classes and aliases that `fn`'s annotations name, and that users cannot import."""
    for hint in typing.get_type_hints(fn).values():
        yield from (cls.__name__ for cls in classes_in(hint) if is_private(cls))
    for text in inspect.unwrap(fn).__annotations__.values():
        for node in ast.walk(ast.parse(text)) if isinstance(text, str) else ():
            name = getattr(node, "id", None) or getattr(node, "attr", None)
            if name in ALIASES and name not in cleanstop.__all__ + getattr(inspect.getmodule(fn), "__all__", []):
                yield name


def is_private(cls):
    if not (cls.__module__.startswith("cleanstop.") and "._" in cls.__module__):
        return False
    packages = [cleanstop, cleanstop.fs, cleanstop.sync, cleanstop.testing]
    return not any(cls.__name__ in each.__all__ and getattr(each, cls.__name__) is cls for each in packages)


ALIASES = {
    name
    for path in Path(cleanstop.__file__).parent.rglob("*.py")
    for name in re.findall(r"^(\w+): TypeAlias", path.read_text(encoding="utf-8"), re.MULTILINE)
}
IMPORTABLE = [name for name in public_modules() if name not in ("cleanstop.integrations.ray", TORCH)]


@pytest.mark.parametrize("section", [name for name in IMPORTABLE if not name.startswith("cleanstop.compat")])
def test_every_type_in_a_public_signature_can_be_imported(section):
    missing = set()
    for value in exported(section):
        missing.update(name for fn in signatures(value) for name in unexported_types(fn))
        if inspect.isclass(value):
            hints = [hint for name, hint in typing.get_type_hints(value).items() if not name.startswith("_")]
            missing.update(cls.__name__ for cls in classes_in(hints) if is_private(cls))
    assert missing == set()


def test_a_private_class_or_alias_in_a_signature_is_seen():
    leaky = types.FunctionType((lambda a, b: None).__code__, {"Leave": int, "__name__": "cleanstop"})
    leaky.__annotations__ = {"a": list[Resuming], "b": "Leave"}
    assert set(unexported_types(leaky)) == {"Resuming", "Leave"}


@pytest.mark.parametrize("section", IMPORTABLE)
def test_errors_and_functions_bear_their_public_module_and_all_can_be_inspected(section):
    for value in exported(section):
        if inspect.isfunction(value) or issubclass(value, BaseException):
            assert value.__module__ == section, value
        else:
            assert f"class {value.__name__}" in inspect.getsource(value)
        assert pickle.loads(pickle.dumps(value)) is value
        typing.get_type_hints(value)
        for fn in signatures(value):
            assert "def " in inspect.getsource(fn)


def test_errors_print_under_the_packages_name():
    assert traceback.format_exception_only(cleanstop.SourceError("gone")) == ["cleanstop.SourceError: gone\n"]


def test_overloads_survive_the_renaming():
    assert len(typing.get_overloads(cleanstop.atomic_write)) > 1


def test_type_checkers_see_every_public_name_as_exported():
    tree = ast.parse(Path(cleanstop.__file__).read_bytes())
    exported = [node.name for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname == node.name]
    assert sorted(exported) == cleanstop.__all__, "write each as `from .home import X as X`"


@pytest.mark.parametrize("start", ["cleanstop.ingest", "cleanstop.sync", "cleanstop.mds"])
def test_an_error_that_nobody_has_imported_is_renamed_too(start):
    code = f"""
import cleanstop
{start}
print(*(cls.__module__ for cls in cleanstop.CleanstopError.__subclasses__() if cls.__name__ == "IngestError"))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["cleanstop"]


if __name__ == "__main__":
    text = "\n\n".join("\n".join([f"[{section}]", *actual(section)]) for section in SECTIONS)
    PINNED.write_text(text + "\n", encoding="utf-8")


def test_ingest_takes_the_same_options_on_ray():
    on_ray = dict(inspect.signature(load("cleanstop.integrations.ray").ingest).parameters)
    del on_ray["address"], on_ray["workers"]
    assert on_ray == dict(inspect.signature(cleanstop.ingest).parameters)

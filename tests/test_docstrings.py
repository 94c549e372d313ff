"""Every public function, class and method has a docstring that explains each of its parameters.

One that says "The blocking form of `X`", or "`X`, which explains the parameters", may leave out what X explains.
"""

import dataclasses
import importlib.util
import inspect
import pkgutil
import re
import typing

import pytest
from test_public_api import HANDED_OUT, NEEDS, TORCH, is_written_out, load, own_classes, public_modules

SECTION = re.compile(r"^(Args|Keyword Args|Attributes):\n((?:(?: .*)?\n)+)", re.MULTILINE)
ENTRY = re.compile(r"^    \*{0,2}(\w+)(?: \(.*?\))?:\s+\S", re.MULTILINE)
REFERENCE = re.compile(r"[Bb]locking form of \W*([\w.]*\w)|([\w.]*\w)\W*which explains")


def explained(value, sections=("Args", "Keyword Args", "Attributes")):
    found = SECTION.findall(inspect.cleandoc(value.__doc__ or "") + "\n")
    return {name for title, body in found if title in sections for name in ENTRY.findall(body)}


def referred_to(value, module, owner):
    """What `value` wraps, and the functions and classes that its docstring sends the reader to."""
    if hasattr(value, "__wrapped__"):
        yield value.__wrapped__
    for match in REFERENCE.finditer(" ".join((value.__doc__ or "").split())):
        name = match[1] or match[2]
        if owner and hasattr(owner, name):
            yield getattr(owner, name)
        for prefix in ("", "cleanstop.", f"{module}.", f"{module.removesuffix('.sync')}.", "cleanstop.hub."):
            if (prefix + name).startswith("cleanstop."):
                try:
                    yield pkgutil.resolve_name(prefix + name)
                except (AttributeError, ImportError):
                    continue


def parameter_names(fn):
    takes_anything = str(inspect.signature(fn)).startswith(("(*args", "(self, *args"))
    forms = (typing.get_overloads(fn) if takes_anything else []) or [fn]
    return {name for form in forms for name in inspect.signature(form).parameters} - {"self", "cls"}


def constructor(cls):
    made = next((each.__init__ for each in own_classes(cls) if "__init__" in vars(each)), None)
    return made if made and is_written_out(made) and cls.__name__ not in HANDED_OUT else None


def unexplained(value, module="cleanstop", owner=None):
    sources = [value, *referred_to(value, module, owner)]
    if not inspect.isclass(value):
        wanted = parameter_names(value)
    elif made := constructor(value):
        wanted = parameter_names(made)
        sources += [made, *own_classes(value)]
        if issubclass(value, BaseException):
            wanted -= {"args", "message"}  # as for any exception
    else:
        wanted = {each.name for each in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        wanted.update(getattr(value, "_fields", ()))
        sources += own_classes(value)
    return {name for name in wanted if name[0] != "_"}.difference(*map(explained, sources))


def public_methods(cls):
    members = {key: value for each in reversed(own_classes(cls)) for key, value in vars(each).items()}
    foreign = [each for each in cls.__mro__ if each not in own_classes(cls)]
    for key, value in members.items():
        fn = getattr(value, "fget", getattr(value, "__func__", value))
        # A method that overrides another library's is described by that library.
        if key[0] != "_" and inspect.isfunction(fn) and not any(hasattr(each, key) for each in foreign):
            yield key, fn


def public_objects():
    for section in public_modules():
        if section in NEEDS and importlib.util.find_spec(NEEDS[section]) is None:
            continue
        module = load(section)
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            if inspect.isfunction(value) or inspect.isclass(value):
                yield pytest.param(value, section, None, id=f"{section}.{name}")
            if inspect.isclass(value) and section != TORCH:  # whose methods all override torch's
                for key, fn in public_methods(value):
                    yield pytest.param(fn, section, value, id=f"{section}.{name}.{key}")


@pytest.mark.parametrize(("value", "module", "owner"), list(public_objects()))
def test_the_docstring_explains_every_parameter(value, module, owner):
    # A dataclass without a docstring is given its signature as one.
    assert value.__doc__, "it has no docstring"
    assert not value.__doc__.startswith(f"{value.__name__}("), "it has no docstring"
    missing = unexplained(value, module, owner)
    assert not missing, f"not under Args or Attributes: {', '.join(sorted(missing))}"


def test_a_parameter_that_is_only_mentioned_counts_as_missing():
    def example(first, second, *rest, third):
        """Uses `second`.

        Args:
            first: Explained, and goes on about
                third: on the next line.
            *rest: Explained.

        Raises:
            second: Not an argument.
        """

    assert unexplained(example) == {"second", "third"}

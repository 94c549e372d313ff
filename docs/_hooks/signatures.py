"""A Griffe extension that shows signatures in the reference as callers see them, not as the source spells them."""

import griffe

MANAGERS = {"contextmanager": "ContextManager", "asynccontextmanager": "AsyncContextManager"}
# What each wrapper makes of a function, and its return type if that changes.
WRAPPERS = {
    "blocking_function": ("blocking", None),
    "blocking_manager": ("blocking", None),
    "_in_thread": ("async", None),
    "_here_or_in_cloud": ("async", None),
    "_opening": ("async", "Opening"),
    "_method": ("session's", None),
    "_call": ("session's", None),
    "_block": ("session's", None),
}


def walk(parent):
    for member in list(parent.members.values()):
        if not member.is_alias:
            yield member
            yield from walk(member)


def resolve_constant(value, package):
    """Turn a default such as ``LOCK_TIMEOUT`` into its value."""
    if isinstance(value, griffe.ExprName | griffe.ExprAttribute) and str(value).rpartition(".")[2].isupper():
        path = value.canonical_path
        if path.startswith("cleanstop.") and (found := package.modules_collection[path].value) is not None:
            return resolve_constant(found, package)
    if isinstance(value, griffe.ExprCall) and str(value.function) == "_DefaultAttempts":  # an int with a mark
        return value.arguments[0]
    return value


def show_as_context_manager(function):
    """A generator under ``@contextmanager`` is entered, not iterated or awaited."""
    for decorator in function.decorators:
        manager = MANAGERS.get(decorator.callable_path.rpartition(".")[2])
        if manager and isinstance(function.returns, griffe.ExprSubscript):
            function.returns = griffe.ExprSubscript(manager, function.returns.slice)
            function.labels.discard("async")


def hide_private_constructor(cls):
    """A class that does not explain its constructor's parameters is one that users are handed and never make."""
    if any(str(base).endswith(("Error", "Exception")) for base in cls.bases):
        return
    init = None if cls.name == "Configured" else cls.members.get("__init__")  # Session explains that one
    if init and init.lineno and not any(each.docstring and "Args:" in each.docstring.value for each in (cls, init)):
        init.parameters = griffe.Parameters()


def show_as_function(attribute, package):
    """``name = _wrapper(function)`` is the async or the blocking form of that function, with the same parameters."""
    call = attribute.value
    wrapper = str(call.function) if isinstance(call, griffe.ExprCall) else None
    if wrapper not in WRAPPERS:
        return
    form, returns = WRAPPERS[wrapper]
    path = call.arguments[0].canonical_path
    original = package.modules_collection[path]
    if attribute.parent.is_class:
        path = f"cleanstop.sync.{attribute.name}" if wrapper != "_method" else f"cleanstop.{attribute.name}"
    text = f"The {form} form of [`{path}`][], which explains the parameters."
    if wrapper == "_opening":
        text += " Await it, or use `async with`. The file has aiofiles' interface."
    if wrapper == "blocking_manager":  # its last argument is the return type
        returns = call.arguments[-1]
    function = griffe.Function(attribute.name, returns=returns or original.returns, docstring=griffe.Docstring(text))
    function.parameters = original.parameters
    if (form == "async" and not returns) or (wrapper == "_method" and "async" in original.labels):
        function.labels.add("async")
    attribute.parent.set_member(attribute.name, function)


class Signatures(griffe.Extension):
    def on_package(self, *, pkg, **kwargs):
        for member in walk(pkg):
            if member.is_function:
                show_as_context_manager(member)
                for parameter in member.parameters:
                    parameter.default = resolve_constant(parameter.default, pkg)
            elif member.is_class:
                hide_private_constructor(member)
            elif member.is_attribute:
                member.value = resolve_constant(member.value, pkg)
        attributes = [member for member in walk(pkg) if member.is_attribute]
        for member in sorted(attributes, key=lambda member: member.parent.is_class):  # once the originals are done
            show_as_function(member, pkg)

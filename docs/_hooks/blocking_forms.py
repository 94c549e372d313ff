"""Shows ``name = _blocking(async_function)`` in the reference as the function that it is."""

import griffe


class BlockingForms(griffe.Extension):
    def on_package(self, *, pkg, **kwargs):
        for module in pkg["sync"].modules.values():
            for name, member in list(module.members.items()):
                call = None if member.is_alias else getattr(member, "value", None)
                if isinstance(call, griffe.ExprCall) and call.canonical_path.endswith("._blocking"):
                    path = call.arguments[0].canonical_path
                    original = pkg.modules_collection[path]
                    text = f"The blocking form of [`{path}`][], which explains the parameters."
                    blocking = griffe.Function(name, returns=original.returns, docstring=griffe.Docstring(text))
                    blocking.parameters = original.parameters
                    module.set_member(name, blocking)

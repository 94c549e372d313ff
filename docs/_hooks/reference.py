"""Makes the reference pages from each public module's names, and warns if a name is missing from the site.

The source is read, not imported, so the build needs neither torch nor Ray.
"""

from pathlib import Path

import griffe
from mkdocs.plugins import get_plugin_logger
from mkdocs.structure.files import File

SOURCE = Path(__file__).parents[2] / "src"
# The top-level names are too many for one page. Each goes on the first page that lists where it is defined.
TOPICS = {
    "retries": ("Retries", ("_retry", "_core.time_limit")),
    "guards": ("Guards", ("_guards",)),
    "concurrency": ("Tasks, threads and processes", ("_bulk", "_core.threads")),
    "temp-files": ("Temp files and atomic writes", ("_temp", "_disk")),
    "transfers": (
        "Downloads and uploads",
        ("_transfer", "_stores", "_cache", "_formats", "_datasets.api", "_datasets.session"),
    ),
    "datasets": ("Datasets and checkpoints", ("_datasets", "_checkpoints")),
    "errors": ("Errors and units", ("_core",)),
}
MAIN = {"FlakyServer", "atomic_write", "checkpoints", "concurrently", "ingest", "retrying"}

log = get_plugin_logger("reference")
expected = {}  # each page's public names


def public_modules(package):
    for name, member in package.members.items():
        if not name.startswith("_") and not member.is_alias and member.is_module:
            yield member
            yield from public_modules(member)


def public_names(module):
    if module.parent:
        return module.exports or ()
    return [name for name, target in module.imports.items() if target.startswith("cleanstop._") and name[0] != "_"]


def is_type_alias(member):
    return member.is_attribute and str(member.annotation) == "TypeAlias"


def public_members(module):
    """The main entry points, the other functions, the classes, then type aliases and constants."""
    members = [module[str(name)] for name in public_names(module)]
    members = [member for member in members if not member.is_module]
    return sorted(
        members, key=lambda member: (member.name not in MAIN, not member.is_function, not member.is_class, member.name)
    )


def pages(package):
    """Yield each page's name, the text at its top and its members."""
    aliases = [member for member in public_members(package) if is_type_alias(member)]
    rest = [member for member in public_members(package) if not is_type_alias(member)]
    for name, (title, homes) in TOPICS.items():
        members = [member for member in rest if member.canonical_path.removeprefix("cleanstop.").startswith(homes)]
        rest = [member for member in rest if member not in members]
        yield name, f"# {title}\n\nImport these from `cleanstop`.", members
    yield "types", "# Type aliases\n\nFor your own annotations. Import these from `cleanstop`.", aliases
    for member in rest:
        log.warning(f"{member.path} is on no page: add where it is defined to TOPICS")
    for module in public_modules(package):
        if members := public_members(module):
            options = "{members: false, show_root_heading: false, show_root_toc_entry: false}"
            top = f"# {module.path}\n\n::: {module.path}\n    options: {options}"
            yield module.path.removeprefix("cleanstop."), top, members


def directive(member):
    if member.is_class and any(str(base).endswith(("Error", "Exception", "Warning")) for base in member.bases):
        return f"::: {member.path}\n    options: {{show_bases: true, inherited_members: false}}"  # what catches it
    if member.is_function and member.overloads and member.parameters[0].name == "args":
        return f"::: {member.path}\n    options: {{show_overloads: true, overloads_only: true}}"
    return f"::: {member.path}"


def on_files(files, config):
    expected.clear()
    extensions = griffe.load_extensions(str(Path(__file__).with_name("signatures.py")))
    package = griffe.load("cleanstop", search_paths=[SOURCE], allow_inspection=False, extensions=extensions)
    for name, top, members in pages(package):
        uri = f"reference/{name}.md"
        expected[uri] = [member.path for member in members]
        content = "\n\n".join([top, *map(directive, members)])
        files.append(File.generated(config, uri, content=content))


def on_post_page(output, page, config):
    for path in expected.get(page.file.src_uri, ()):
        if f'<h2 id="{path}"' not in output:
            log.warning(f"{path} is public, but {page.file.src_uri} does not show it")

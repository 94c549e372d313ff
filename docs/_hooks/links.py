"""Makes links that leave docs/ work in the site: each file that they name becomes a page beneath project/."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[2]
IN_NAV = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"]
# Code is matched too, so that what looks like a link inside it is left alone.
LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?P<target>[\w./-]+)(?P<anchor>#[^)\s]*)?\)", re.S)


def page_for(path):
    """The page of the site that shows a path in the repository."""
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    # MkDocs takes no page from a hidden folder.
    return f"project/{path.lstrip('.').removesuffix('.md')}.md"


def markdown_for(path):
    source = ROOT / path
    if source.is_dir():
        names = sorted(each.name for each in source.iterdir() if each.is_file())
        return f"# {path}/\n\n" + "".join(f"- [`{name}`]({source.name}/{name})\n" for name in names)
    text = source.read_text(encoding="utf-8")
    return text if source.suffix == ".md" else f"# {path}\n\n````{source.suffix[1:]}\n{text}\n````\n"


def on_files(files, config):
    waiting = [*IN_NAV, *(f"docs/{page.src_uri}" for page in files.documentation_pages() if page.abs_src_path)]
    seen = set(waiting)

    def rewrite(link, path):
        if not link["target"]:
            return link[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link["target"]))
        if not (ROOT / target).exists():
            return link[0]  # MkDocs reports it
        if target not in seen and not target.startswith("docs/"):
            seen.add(target)
            waiting.append(target)
        relative = posixpath.relpath(page_for(target), posixpath.dirname(page_for(path)) or ".")
        return f"]({relative}{link['anchor'] or ''})"

    while waiting:
        path = waiting.pop()
        content = LINK.sub(lambda link, path=path: rewrite(link, path), markdown_for(path))
        if path.startswith("docs/"):
            files.get_file_from_path(page_for(path)).content_string = content
        else:
            inclusion = InclusionLevel.INCLUDED if path in IN_NAV else InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, page_for(path), content=content, inclusion=inclusion))

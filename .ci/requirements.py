"""Print what cleanstop and one of its extras need: requirements.py EXTRA [PACKAGE TO LEAVE OUT]..."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]


def expand(requirements):
    for requirement in requirements:
        name, extras = re.match(r"([\w.-]+)\s*(?:\[(.*?)\])?", requirement).groups("")
        if name == project["name"]:
            for extra in extras.replace(",", " ").split():
                yield from expand(project["optional-dependencies"][extra])
        elif name.lower() not in sys.argv[2:]:
            yield requirement


print(*expand(project["dependencies"] + project["optional-dependencies"][sys.argv[1]]), sep="\n")

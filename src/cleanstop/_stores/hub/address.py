"""``hf://[TYPE/]OWNER/NAME[@REVISION][/PATH]``, and the HTTP paths that it stands for. No I/O happens here."""

from __future__ import annotations

import os
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from ..._core.errors import SourceError
from ..http.url import HttpUrl

REPO_TYPES = ("model", "dataset", "space", "kernel")
COMMIT = re.compile("[0-9a-f]{40}")

_FORM = "write hf://OWNER/NAME, hf://datasets/OWNER/NAME or hf://spaces/OWNER/NAME, then any @REVISION and /PATH"
_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_REPO_ID = re.compile(rf"({_NAME}/{_NAME})(?:@(refs/pr/[0-9]+|refs/convert/[\w.-]+|[^/]+))?(?:/(.*))?", re.A | re.S)


class HubPath(NamedTuple):
    """A file or folder in one revision of a repository. An empty ``path`` is the whole of it."""

    repo_type: str  # one of REPO_TYPES
    repo_id: str
    revision: str = "main"
    path: str = ""

    @classmethod
    def parse(cls, url: str) -> HubPath:
        """Raises ``ValueError``."""
        rest = url.partition("://")[2].strip("/")
        repo_type = "model"
        first, _, after = rest.partition("/")
        if first == "buckets":
            raise ValueError("only repositories can be read from the Hub, and not buckets")
        if first in REPO_TYPES:
            raise ValueError(f"write hf://{first}s/, not hf://{first}/")
        if first.removesuffix("s") in REPO_TYPES:
            rest = after
            repo_type = first.removesuffix("s")
        match = _REPO_ID.fullmatch(rest)
        if match is None:
            raise ValueError(_FORM)
        revision = unquote(match[2] or "main")
        path = match[3] or ""
        if not {"", ".", ".."}.isdisjoint(f"{revision}/{path or 'x'}".split("/")):
            raise ValueError("its revision and path may have no empty part, and none that is '.' or '..'")
        return cls(repo_type, match[1], revision, path)

    @property
    def url(self) -> str:
        revision = "" if self.revision == "main" else f"@{_quoted(self.revision)}"
        return f"hf://{self._prefix}{self.repo_id}{revision}" + (f"/{self.path}" if self.path else "")

    @property
    def is_pinned(self) -> bool:
        return COMMIT.fullmatch(self.revision) is not None

    @property
    def page(self) -> str:
        """The repository's web page. This and the following are relative to the endpoint."""
        return f"/{self._prefix}{self.repo_id}"

    @property
    def revision_api(self) -> str:
        return f"/api/{self.repo_type}s/{self.repo_id}/revision/{_quoted(self.revision)}"

    @property
    def tree_api(self) -> str:
        folder = f"/{_quoted(self.path)}" if self.path else ""
        return f"/api/{self.repo_type}s/{self.repo_id}/tree/{_quoted(self.revision)}{folder}"

    @property
    def content(self) -> str:
        return f"{self.page}/resolve/{_quoted(self.revision)}/{_quoted(self.path, '/')}"

    @property
    def _prefix(self) -> str:
        return "" if self.repo_type == "model" else f"{self.repo_type}s/"


def endpoint_of(given: str | None) -> str:
    endpoint = (given or os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    try:
        HttpUrl(endpoint + "/")
    except ValueError as error:
        raise SourceError(f"The Hub's endpoint cannot be used: {error}. Check HF_ENDPOINT.") from None
    return endpoint


def _quoted(text: str, safe: str = "") -> str:
    return quote(text, safe, errors="surrogateescape")

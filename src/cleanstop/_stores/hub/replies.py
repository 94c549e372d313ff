"""What the Hub's replies mean. No I/O happens here."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from ..._core.errors import SourceError
from ..base import TransientError
from ..http import rules
from ..http.engines.base import Response
from ..trust import Trust, origins_of
from .address import COMMIT, HubPath

_SHA256 = re.compile("[0-9a-f]{64}")
_LINK = re.compile(r"<([^>]*)>([^<]*)")
_NEXT = re.compile(r"""\brel *= *["']?next\b""", re.IGNORECASE)
_LOG_IN = "set HF_TOKEN or run `hf auth login`"


class HubFile(NamedTuple):
    """A file in a listing. Its hashes are known to be hex; its ``path`` is not known to be a safe name."""

    path: str  # from the top of the repository
    size: int
    git_sha1: str  # of the pointer, if the file is in LFS
    lfs_sha256: str | None = None
    xet_hash: str | None = None

    @property
    def checksum(self) -> str:
        return f"sha256:{self.lfs_sha256}" if self.lfs_sha256 else f"git_sha1:{self.git_sha1}"


def commit_in(document: Any) -> str:
    """Raises ``ValueError``, ``TypeError`` or ``LookupError`` if it is not what a Hub sends, as does ``entries_in``."""
    return _hex(COMMIT, document["sha"])


def entries_in(document: Any) -> dict[str, HubFile | None]:
    """By path, with None for a folder."""
    if not isinstance(document, list):
        raise TypeError
    entries: dict[str, HubFile | None] = {}
    for entry in document:
        path = entry["path"]
        if not isinstance(path, str):
            raise TypeError
        entries[path] = _file(entry) if entry["type"] == "file" else None
    return entries


def _file(entry: dict[str, Any]) -> HubFile:
    lfs = entry.get("lfs")
    xet = entry.get("xetHash")
    size = (lfs or entry)["size"]
    if type(size) is not int or size < 0:
        raise ValueError
    # Those who may not read a gated repository are shown asterisks for its hashes, and are refused the files.
    if lfs and set(lfs["oid"]) == {"*"}:
        raise PermissionError
    sha256 = _hex(_SHA256, lfs["oid"]) if lfs else None
    return HubFile(entry["path"], size, _hex(COMMIT, entry["oid"]), sha256, xet if isinstance(xet, str) else None)


def _hex(form: re.Pattern[str], text: str) -> str:
    if not form.fullmatch(text):
        raise ValueError
    return text


def next_page(response: Response) -> str | None:
    for target, parameters in _LINK.findall(response.headers.get("link", "")):
        if _NEXT.search(parameters):
            return str(target)
    return None


def refusal(where: HubPath, label: str, endpoint: str, response: Response) -> Exception:
    """The error for a reply that is not what we asked for."""
    status = response.status
    headers = response.headers
    repo = f"the {where.repo_type} {where.repo_id}"
    code = headers.get("x-error-code")
    message = "".join(filter(str.isprintable, headers.get("x-error-message", "")))
    said = f" The Hub says: {message[:300]}" if message else ""
    has_token = "authorization" in response.request.headers
    general = rules.refusal(label, status, headers)
    if not Trust(origins_of(endpoint)).allows(response.request.url.origin):  # the storage host
        return general
    if code == "GatedRepo":
        return gated(where, label, endpoint, status)
    if code == "RevisionNotFound":
        text = f"{repo} has no branch, tag or commit {where.revision!r}. See {endpoint}{where.page} for those it has"
        text += "; write a slash in a branch's name as %2F."
    elif code == "EntryNotFound":
        return missing(where, label)
    elif code == "EgressLimitReached":
        text = f"the account has used up its downloads. Check its plan, or use another token.{said}"
    elif status == 401 and has_token and code != "RepoNotFound":
        text = f"the Hub refuses the token, or {repo} does not exist. To give a valid token, {_LOG_IN}.{said}"
    elif code == "RepoNotFound" or status == 401:
        text = f"{repo} does not exist, or is private. Check its name"
        text += " (that of a dataset begins hf://datasets/)" if where.repo_type == "model" else ""
        text += ", and that the token may read it." if has_token else f". If it is private, {_LOG_IN}."
    elif isinstance(general, TransientError):
        if status == 429 and not has_token:
            general.args = (f"{general} (the limit is higher with a token: {_LOG_IN})",)
        return general
    elif status == 403:
        text = f"the Hub denies access to {repo}. Check the token's permissions.{said}"
    else:
        text = f"HTTP {status} from {endpoint}. Check the address, and HF_ENDPOINT.{said}"
    return SourceError(f"{label}: {text}", status)


def gated(where: HubPath, label: str, endpoint: str, status: int = 403) -> SourceError:
    return SourceError(
        f"{label}: the {where.repo_type} {where.repo_id} is gated. Ask for access at {endpoint}{where.page}. Once it "
        f"is granted, {_LOG_IN} with a token of that account that may read gated repositories.",
        status,
    )


def missing(where: HubPath, label: str) -> SourceError:
    top = where._replace(path="").url
    return SourceError(f"{label}: there is no such file or folder. `cleanstop ls {top}` shows what there is.", 404)

"""What each source is saved as. No name leads outside the destination, and no two sources share one."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote, unquote, urljoin, urlsplit

from ..._core.errors import SourceError
from ..._core.urls import is_local, local_path, scheme_of
from ..._formats.names import PLAIN_NAME, PLAIN_PART, WINDOWS, quoted, safe_name
from ..._stores.http.rules import NO_LISTING
from ..._stores.trust import origins_of
from ..destination.aliases import Aliases
from ..identity import place_of
from ..source import Source

RENAME_ADVICE = "Give it a name with Source(url, path)."
CLASH_ADVICE = "Give one another with Source(url, path), or keep their folders with keep_paths=True or base_url."
CLASH_ADVICE_FOR_HTTP = f"{CLASH_ADVICE} If their server names them, use server_names=True."


def resolve(source: Source, base_url: str | None) -> Source:
    """``source`` with its URL and mirrors made absolute against ``base_url``, which is taken for a folder."""
    if base_url is None or source._local or source._stream:
        return source
    url, mirrors = _join(base_url, source.url), tuple(_join(base_url, mirror) for mirror in source.mirrors)
    if source.url.startswith("/") and source._homes is None and origins_of(url) != origins_of(base_url):
        source = source._replace(_homes=origins_of(base_url))  # it is //other-host/name
    return source if (url, mirrors) == (source.url, source.mirrors) else source._replace(url=url, mirrors=mirrors)


def resolve_given(source: Source, base_url: str | None) -> Source:
    """As ``resolve``, for a source that may be a manifest's literal name."""
    if source._literal and base_url is not None:
        source = source._replace(url=url_for(base_url, source.url), _literal=False)
    return resolve(source, base_url)


def _join(base: str, location: str) -> str:
    if scheme_of(location):
        return location
    if not scheme_of(base):
        return os.path.join(base, location)
    folder, mark, query = base.partition("?")
    folder = folder.removesuffix("/") + "/"
    if scheme_of(base) not in ("http", "https", "file"):
        return folder + location.removeprefix("./")
    if PLAIN_NAME.fullmatch(location):
        return folder + location + mark + query
    joined = urljoin(folder, location if location.startswith("/") else f"./{location}")
    inherits = "?" not in location and joined.startswith(folder)  # a signature for the whole folder
    return joined + mark + query if inherits else joined


def url_for(base: str | None, name: str) -> str:
    """The relative source for a literal file name, whose ``%``, ``#`` or ``?`` mean nothing."""
    return quote(name, errors="surrogateescape") if base and scheme_of(base) in ("http", "https", "file") else name


def name_of(source: Source, base_url: str | None, keep_paths: bool = False) -> str:
    """Its ``path``; else its path below ``base_url``; else its last segment. ``source`` must be resolved.

    With ``keep_paths``, a remote source that has no ``path`` is named by its URL's whole path.
    """
    name = source.path
    try:
        if name is None:
            place, path = split(source.url)
            base_place, folder = split(base_url) if base_url and not source._local else (None, "")
            folder = folder.removesuffix("/") + "/"
            if keep_paths and place:
                name = re.sub("/{2,}", "/", path).removeprefix("/")
            elif place == base_place and path.startswith(folder):
                name = path[len(folder) :]
            else:
                name = path.rpartition("/")[2]
            if scheme_of(source.url) in ("http", "https"):
                name = unquote(name, errors="replace" if WINDOWS else "surrogateescape")
        return safe_name(name)
    except ValueError as error:
        problem = f"cannot be saved as {quoted(name)}: {error}" if name is not None else "is not a valid URL"
        if is_for_server(source) and name is not None and name.rpartition("/")[2] == "":
            problem += f". {NO_LISTING} If it is one file and its server names it, use server_names=True"
        raise SourceError._advising(f"{source} {problem}.", RENAME_ADVICE) from None


def own_name(source: Source) -> str:
    """What a source calls itself, for the sake of its suffix; not to be saved under."""
    try:
        return source.path or split(source.url)[1].rpartition("/")[2]
    except ValueError:
        return ""


def is_for_server(source: Source) -> bool:
    """Could its server name it? ``source`` must be resolved."""
    return source.path is None and not source._problem and scheme_of(source.url) in ("http", "https")


# With no query, password or escape, so the URL is its folder and its name, and holds no secret.
_PLAIN_FOLDER = re.compile(r"(https?|s3|gs|az)://[\w.:-]+/([\w./-]*/)?")
_PLAIN_NAME = re.compile(r"[\w./-]*[\w.-]")


def home_of(source: Source, name: str) -> str:
    """A hash of the folder at the source that ``name`` is relative to, which all the files of one dataset share.

    It is the URL up to the name, or else the URL's own folder, with no query and no revision. Empty if there is none.
    It blocks if the source is local.
    """
    if not name or source._stream is not None:
        return ""
    folder = source.url.removesuffix(name)
    if folder != source.url and _PLAIN_NAME.fullmatch(name) and _PLAIN_FOLDER.fullmatch(folder):
        return _home_of_folder(folder)
    return _home_of(source.url, name)


@lru_cache(maxsize=64)
def _home_of_folder(folder: str) -> str:
    """The same for each of its files, which may be millions."""
    return _home_of(folder + "file", "file")


def _home_of(url: str, name: str) -> str:
    try:
        place, path = split(url)
    except ValueError:
        return ""
    if not place:
        path = os.path.abspath(path).replace(os.sep, "/")
    elif place.startswith(("http:", "https:")):
        path = unquote(path, errors="surrogateescape")
    parts = path.removesuffix("/").split("/")
    *folders, last = name.split("/")
    if last in parts:  # it need not be the end, as in files/a.csv/content
        while parts.pop() != last:
            pass
        while folders and parts and folders.pop() == parts[-1]:
            parts.pop()
    else:
        parts.pop()
    return place_of(f"{place or 'file://'}{'/'.join(parts)}/")[:16]


def split(location: str) -> tuple[str, str]:
    """Its origin or bucket, which is empty for a local file, and its path."""
    scheme = scheme_of(location)
    if scheme in ("", "file"):
        return "", local_path(location).replace(os.sep, "/")
    if scheme in ("http", "https"):
        parts = urlsplit(location)
        return f"{scheme}://{parts.netloc.rpartition('@')[2].lower()}", parts.path
    if scheme == "hf":
        from ..._stores.hub.address import HubPath

        with suppress(ValueError):  # the run says what is wrong with it
            where = HubPath.parse(location)
            path = f"/{where.path}/" if where.path and location.endswith("/") else f"/{where.path}"
            return HubPath(where.repo_type, where.repo_id).url, path
    bucket, slash, key = location.partition(":")[2].removeprefix("//").partition("/")
    return f"{scheme}://{bucket}", slash + key


class Names:
    """The names taken in one run. If they are for a local ``folder``, that decides which of them are one.

    With ``merge``, for sources that are ours to change, a repeat adds its checksum and size to the first.
    """

    def __init__(self, folder: str | None = None, *, merge: bool = False) -> None:
        aliases = None if folder is None else Aliases(folder)
        self.place: Callable[[str], str] = str if aliases is None else aliases.place
        self.must_look: Callable[[str], bool] = (lambda name: False) if aliases is None else aliases.must_look
        self._merge = merge
        self._files: dict[str, Source] = {}
        self._folders: dict[str, Source] = {}
        self._other_names: dict[str, str] = {}  # by a file's place, its name if that is another

    def claim(self, name: str, source: Source) -> bool:
        """False if this very source has the name already. Blocks if ``must_look``."""
        place = self.place(name)
        first = self._files.get(place)
        if first is not None:
            first_name = self._other_names.get(place, place)
            if first_name != name:
                if _are_one_file(first, source):  # as when a copy of a folder has the links of its original
                    return True
                problem = f"{first} and {source} need the names {first_name!r} and {name!r}, which are one file there"
                raise SourceError._advising(f"{problem}, through a link or to its disk.", CLASH_ADVICE)
            if not _is_repeat(first, source):
                raise _clash(first, source, name)
            self._check_repeat(first, source)
            return False
        if place in self._folders:
            raise _clash(self._folders[place], source, name)
        if "/" in place:
            self._claim_folders(place, source)
        if place != name:
            self._claim_folders(name, source)  # no file may replace a link on its way
            self._other_names[place] = name
        self._files[place] = source
        return True

    def is_taken(self, name: str) -> bool:
        """Has a file of the run this name, in any spelling? Blocks as ``claim`` does."""
        return self.place(name) in self._files

    def _claim_folders(self, name: str, source: Source) -> None:
        new = []
        folder = name
        while (folder := folder.rpartition("/")[0]) and folder not in self._folders:
            if folder in self._files:
                raise _clash(self._files[folder], source, name)
            new.append(folder)
        self._folders.update(dict.fromkeys(new, source))

    def _check_repeat(self, first: Source, second: Source) -> None:
        for field in ("checksum", "size"):
            known, given = getattr(first, field), getattr(second, field)
            if known is None and self._merge:
                first._set(**{field: given})
            elif given not in (None, known):
                raise SourceError._advising(
                    f"{second} is listed twice, and not with the same {field}.", "Give it once."
                )


def _is_repeat(first: Source, second: Source) -> bool:
    """Whether they ask for the same bytes. A fragment is never sent."""
    one, other = (
        source.url.partition("#")[0] if scheme_of(source.url) in ("http", "https") else source.url
        for source in (first, second)
    )
    spelled_alike = None in (first.path, second.path) or first.path == second.path
    read_alike = (first.headers, first._stream, first._last) == (second.headers, second._stream, second._last)
    return one == other and spelled_alike and read_alike


def _are_one_file(*sources: Source) -> bool:
    if not all(source._stream is None and is_local(source.url) for source in sources):
        return False
    return len({os.path.realpath(local_path(source.url)) for source in sources}) == 1


def _clash(first: Source, second: Source, name: str) -> SourceError:
    advice = CLASH_ADVICE_FOR_HTTP if is_for_server(first) or is_for_server(second) else CLASH_ADVICE
    return SourceError._advising(f"{first} and {second} both need the name {name!r}.", advice)


# No login, fragment, range or space, and nothing but ASCII.
_ORIGIN = r"https?://[a-zA-Z0-9.-]++(?::(?:[1-5][0-9]{4}|6[0-4][0-9]{3}|[1-9][0-9]{0,3}))?"
_PATH = r"[a-zA-Z0-9_.~%=+,:/-]*"
_QUERY = r"\?[a-zA-Z0-9_.~%=+,:/&;*-]*+"
_URL = re.compile(rf"{_ORIGIN}(?=/){_PATH}/({PLAIN_PART})(?:{_QUERY})?")
_BASE = re.compile(rf"({_ORIGIN}(?:/{_PATH})?)({_QUERY})?")


class PlainUrls:
    """Resolves and names the sources that are plainly one file on an HTTP server."""

    def __init__(self, base_url: str | None) -> None:
        base = _BASE.fullmatch(base_url or "")
        self._has_base = base_url is not None
        self._folder = base[1].removesuffix("/") + "/" if base else None
        self._query = (base[2] or "") if base else ""

    def locate(self, url: str, path: str | None) -> tuple[str, str] | None:
        """The absolute URL and the safe name, or None if the source needs a closer look."""
        if path is not None and not PLAIN_NAME.fullmatch(path):
            return None
        folder = self._folder
        if folder and ":" not in url:
            return (f"{folder}{url}{self._query}", path or url) if PLAIN_NAME.fullmatch(url) else None
        match = _URL.fullmatch(url)
        if match is None:
            return None
        if path or not self._has_base:
            return url, path or match[1]
        if not (folder and url.startswith(folder)):
            return None
        below = url[len(folder) : match.end(1)]
        return (url, below) if PLAIN_NAME.fullmatch(below) else None

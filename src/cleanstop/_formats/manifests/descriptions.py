"""The files in a dataset's JSON description. The description's own ``url`` is a landing page, and never one of them.

Each function takes one element of a list, and gives the fields of its files as ``from_fields`` reads them.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

from ..._core.urls import scheme_of
from ..names import quoted
from .entries import checksum, field_of
from .text import Text

Fields: TypeAlias = dict[str, object]
Reader: TypeAlias = Callable[[Text, dict[str, Any]], Iterator[Fields]]

# A key that gives a format away, for those in which we find no files to fetch.
_KINDS = {
    "stac_version": "a STAC record",
    "@graph": "an RO-Crate or another JSON-LD graph",
    "siblings": "a Hugging Face repository's record",
    "dataFile": "a Dataverse record",
    "latestVersion": "a Dataverse record",
    "datasetVersion": "a Dataverse record",
    "tag_name": "a GitHub release",
    "url_public_api": "a figshare record",
    "conceptrecid": "a Zenodo record",
    "hits": "a page of search results",
    "results": "a page of search results",
    "num_resources": "a CKAN dataset",
    "dataset": "a catalogue of datasets",
    "conformsTo": "a Croissant or DCAT description",
    "recordSet": "a Croissant description",
}
_NEVER_IN_A_FILE = {"stac_version", "dataFile", "tag_name", "url_public_api", "conceptrecid", "num_resources"}
_OF_A_DATASET = {"doi", "license", "licenses", "creator", "creators", "keywords", "publisher", "citation", "@context"}
_OF_A_FILE = {"contentUrl", "downloadURL", "download_url", "browser_download_url"}
_SERVICES = {"html", "text/html", "web page", "website", "api", "wms", "wfs", "wcs", "wmts", "esri rest", "sparql"}
_SUFFIX = re.compile(r"[^/]\.([a-z][a-z0-9]{0,11}|7z)$", re.IGNORECASE)


def kind_of(keys: Collection[str]) -> str | None:
    return next((kind for key, kind in _KINDS.items() if key in keys), None)


def is_description(value: Mapping[str, Any]) -> bool:
    """Whether an object stands for a whole dataset, whatever ``url`` it has."""
    if not _NEVER_IN_A_FILE.isdisjoint(value) or str(value.get("@type")).endswith("Dataset"):
        return True
    return any(isinstance(value.get(key), dict | list) for key in ("files", *LISTS))


def is_resource(value: Mapping[str, Any]) -> bool:
    """Whether an object is a Frictionless Data Resource on its own."""
    marked = not {"schema", "$schema", "profile"}.isdisjoint(value)
    return marked and "path" in value and "name" in value and "url" not in value and "resources" not in value


def may_be_description(value: Mapping[str, Any]) -> bool:
    """For a document that is one object with a ``url``, in no format that we know."""
    if not set(map(field_of, value)) <= {None, "url", "name"}:
        return False  # a size, checksum or path is a file's
    url = next((str(inner) for key, inner in value.items() if field_of(key) == "url"), "")
    if not _OF_A_DATASET.isdisjoint(value) and not _suffix_of(url):
        return True
    return any(_lists_files(inner, 4) for inner in value.values())


def _lists_files(value: Any, depth: int) -> bool:
    if isinstance(value, dict) and any(key in _OF_A_FILE or field_of(key) in ("url", "path") for key in value):
        return True
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > 0 and any(_lists_files(member, depth - 1) for member in members)


@lru_cache(16)
def reader_for(keys: tuple[str, ...]) -> Reader | None:
    """For an element that shows by its own keys where it is from."""
    if "browser_download_url" in keys:
        return _asset
    if "download_url" in keys and not {"computed_md5", "supplied_md5", "is_link_only"}.isdisjoint(keys):
        return _figshare
    if "links" in keys and ("key" in keys or "filename" in keys) and "url" not in map(field_of, keys):
        return zenodo
    if "contentUrl" in keys and "url" not in map(field_of, keys):
        return _distribution
    if "dcat:downloadURL" in keys or ("downloadURL" in keys and not {"byteSize", "accessURL"}.isdisjoint(keys)):
        return _distribution
    return None


def _asset(text: Text, asset: dict[str, Any]) -> Iterator[Fields]:
    """Of a GitHub release. Where there are two URLs, ``url`` gives the asset's metadata."""
    url = asset.get("browser_download_url") or asset.get("url")
    yield {"url": url, "path": asset.get("name"), "size": asset.get("size"), "checksum": asset.get("digest")}


def _figshare(text: Text, file: dict[str, Any]) -> Iterator[Fields]:
    if file.get("is_link_only"):
        return _leave_out(text, file, "it is a link to another site")
    md5 = file.get("computed_md5") or file.get("supplied_md5")
    yield {"url": file["download_url"], "path": file.get("name"), "size": file.get("size"), "md5": md5}


def zenodo(text: Text, file: dict[str, Any]) -> Iterator[Fields]:
    """Also InvenioRDM, where ``self`` gives the file's metadata and ``content`` its bytes."""
    links = file.get("links")
    fields: Fields = {"path": file.get("key") or file.get("filename"), "checksum": file.get("checksum")}
    if isinstance(links, dict):
        fields["url"] = links.get("content") or links.get("download") or links.get("self")
    yield fields | {"size": file.get("size", file.get("filesize"))}


def _distribution(text: Text, given: dict[str, Any]) -> Iterator[Fields]:
    """Croissant, schema.org and DCAT."""
    file = {key.rpartition(":")[2]: value for key, value in given.items()}
    if file.get("containedIn"):
        return  # it comes with its archive
    form = str(file.get("encodingFormat") or file.get("mediaType")).lower()
    if form.startswith("git+"):
        raise ValueError("this Croissant description keeps its files in a Git repository; clone that, or list its URLs")
    url = _literal(file.get("contentUrl") or file.get("downloadURL"))
    if not url or form in _SERVICES:
        return _leave_out(text, file, "it has no link to a file")
    stated_size = _literal(file.get("contentSize", file.get("byteSize")))
    size = re.fullmatch(r"([0-9]{1,20})(?:\.0)?(?: ?(?:B|bytes))?", str(stated_size))
    digest = _checksum(text, file, "sha256", "sha256") or _checksum(text, file, "md5", "md5") or _spdx(text, file)
    if not (digest or file.get("sha256") or file.get("md5")):
        text.warn_of_unused(tuple(key for key in file if key not in ("sha256", "md5")))
    yield {"url": url, "path": _file_name(file.get("name"), url), "size": size and size[1], "checksum": digest}


def _literal(value: object) -> object:
    """JSON-LD may wrap a value in a list of one, and in an object that gives its type."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value.get("@id", value.get("@value")) if isinstance(value, dict) else value


def _spdx(text: Text, file: dict[str, Any]) -> str | None:
    """DCAT's checksum is an object, with an algorithm such as ``spdx:checksumAlgorithm_sha256``."""
    given = file.get("checksum")
    if not isinstance(given, dict):
        return _checksum(text, file, "checksum")
    parts = {key.rpartition(":")[2]: _literal(value) for key, value in given.items()}
    algorithm = str(parts.get("algorithm") or "").rpartition("checksumAlgorithm_")[2]
    return _checksum(text, file | {"checksum": parts.get("checksumValue")}, "checksum", algorithm or None)


def _resource(text: Text, resource: dict[str, Any]) -> Iterator[Fields]:
    """Frictionless has ``path``, and CKAN ``url``."""
    path = resource.get("path")
    url = resource.get("url")
    if path:
        parts = path if isinstance(path, list) else [path]
        known: Fields = {}
        if len(parts) == 1:
            known = {"size": resource.get("bytes"), "checksum": _checksum(text, resource, "hash")}
        elif resource.get("hash"):
            text.warn("parts", f"the hash of {_label(resource)} is of its parts joined, so it is not checked")
        for part in parts:
            yield {"url" if scheme_of(str(part)) else "path": part, **known}
    elif not url:
        _leave_out(text, resource, "its data is inline" if "data" in resource else "it has no link to a file")
    elif str(resource.get("format")).lower() in _SERVICES:
        _leave_out(text, resource, "it is a web page or a service")
    else:
        # CKAN measures only what was uploaded to it. The size of a link, which has no type, was typed in.
        kind = resource.get("url_type")
        size = resource.get("size") if kind and kind not in ("datastore", "api") else resource.get("bytes")
        name = _file_name(resource.get("name"), url)
        yield {"url": url, "path": name, "size": size or None, "checksum": _checksum(text, resource, "hash")}


LISTS: dict[str, Reader] = {"resources": _resource, "assets": _asset}
LISTS |= dict.fromkeys(("distribution", "sc:distribution", "dcat:distribution"), _distribution)
# Keys that call for a closer look.
MARKS = {*_NEVER_IN_A_FILE, *LISTS, "files", "@type", "schema", "$schema", "profile"}


def _file_name(label: object, url: object) -> str | None:
    """A name that may be a mere title is used only if it reads as the name of that file."""
    if not isinstance(label, str) or not (suffix := _SUFFIX.search(label)) or re.search(r"[:\\]|\.\.|^/", label):
        return None
    return label if scheme_of(str(url)) and _suffix_of(str(url)) in (None, suffix[1].lower()) else None


def _suffix_of(url: str) -> str | None:
    match = _SUFFIX.search(re.sub(r"^\w+://[^/]*", "", url.partition("?")[0]))
    return match and match[1].lower()


def _checksum(text: Text, file: dict[str, Any], key: str, algorithm: str | None = None) -> str | None:
    """Publishers also put base64, branch names and remarks in these fields."""
    if not (given := str(file.get(key) or "").strip()):
        return None
    if re.fullmatch(r"[A-Za-z0-9+/]{22}==|[A-Za-z0-9+/]{43}=", given):
        given = base64.b64decode(given).hex()
    try:
        return checksum(given, algorithm)
    except ValueError:
        text.warn("digest", f"the {key} of {_label(file)} is not a checksum, so that file is not checked")
        return None


def _leave_out(text: Text, file: dict[str, Any], why: str) -> None:
    text.warn(f"left out {_label(file)}", f"{_label(file)} is left out: {why}")


def _label(file: dict[str, Any]) -> str:
    return quoted(str(file.get("name") or file.get("title") or file.get("@id") or "an entry"))

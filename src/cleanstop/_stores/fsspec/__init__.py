"""Other schemes, read through fsspec."""

from __future__ import annotations

from ..._core.urls import scheme_of

_OWN_SCHEMES = frozenset(["", "file", "http", "https", "s3", "gs", "az", "hf"])


def needs_fsspec(location: str) -> bool:
    return scheme_of(location) not in _OWN_SCHEMES

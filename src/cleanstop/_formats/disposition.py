"""The file name in a ``Content-Disposition`` header (RFC 6266)."""

from __future__ import annotations

from contextlib import suppress
from email.message import Message
from email.utils import collapse_rfc2231_value


def stated_name(disposition: str | None) -> str:
    """Without any folder, which is not the server's to choose. Empty if it states none. It may not be safe."""
    message = Message()
    message["content-disposition"] = _as_utf8(disposition or "")
    try:
        fields = message.get_params([], "content-disposition")
        # ``filename*`` comes last here, and outranks the plain form, which is its stand-in for old clients.
        names = [collapse_rfc2231_value(value) for key, value in fields if key.lower() == "filename"]
    except (TypeError, ValueError):  # its numbered parts do not fit together
        return ""
    name = next(filter(None, reversed(names)), "")
    return name.replace("\\", "/").rpartition("/")[2].strip()


def _as_utf8(header: str) -> str:
    """Headers are read as Latin-1, but many servers send a name's UTF-8 bytes."""
    with suppress(UnicodeError):
        return header.encode("latin-1").decode()
    return header

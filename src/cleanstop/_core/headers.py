"""A reply's headers as users get them: fit to be sent on by a server of their own."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

# No pattern is compiled here, which would add a tenth to the time of `import cleanstop`.
# These are about one connection, one server, or the form in which the bytes travelled.
_NOT_PASSED_ON = (
    r"connection|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade|alt-svc|date|server|set-cookie2?"
    r"|accept-ranges|content-(range|length|encoding)"
)
_OF_EXACT_BYTES = r"etag|content-md5|(content-|repr-)?digest|x-goog-hash|x-amz-checksum-.*"
_VALID_NAME = r"(?a)[\w!#$%&'*+.^`|~-]+"
_VALID_VALUE = r"[\t -~\x80-\xff]*"


class Headers(Mapping[str, str]):
    """Read-only. It lists names in lower case, and finds them in any."""

    def __init__(self, fields: Mapping[str, str]) -> None:
        self._fields = fields

    def __getitem__(self, name: str) -> str:
        return self._fields[name.lower() if isinstance(name, str) else name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        return f"<Headers: {', '.join(self._fields)}>"  # a value may be a secret


def passed_on(received: Mapping[str, str], *, verbatim: bool) -> dict[str, str]:
    """``received`` has lower-case names. ``verbatim`` says that our bytes are exactly those of its reply."""
    for_one_hop = {name.strip() for name in received.get("connection", "").lower().split(",")}

    def passes(name: str, value: str) -> bool:
        if name in for_one_hop or re.fullmatch(_NOT_PASSED_ON, name):
            return False
        if not verbatim and re.fullmatch(_OF_EXACT_BYTES, name):
            return False
        # A server would refuse to send any other.
        return bool(re.fullmatch(_VALID_NAME, name) and re.fullmatch(_VALID_VALUE, value))

    return {name: value for name, value in received.items() if passes(name, value)}

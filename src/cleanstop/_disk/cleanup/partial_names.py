"""The names of partial files that ``keep_partial`` keeps.

Format 1: ``.cleanstop-partial-1-KEY-ID`` holds the bytes, with ``-STAMP`` added while a process works on it,
and ``.cleanstop-partial-1-KEY-ID.record`` says what they are. KEY stands for the final name.
"""

from __future__ import annotations

import os
import re

from .owners import STAMP

PARTIAL_PREFIX = ".cleanstop-partial-1-"
PARTIAL_NAME = re.compile(
    rf"(?P<base>{re.escape(PARTIAL_PREFIX)}(?P<key>[0-9a-f]{{16}})-[0-9a-f]{{12}})(-(?P<owner>{STAMP})|(?P<record>\.record))?"
)


def partial_key(path: str) -> str:
    """The KEY of the partials that are to become ``path``."""
    import hashlib  # slow to load, and temp files do without it

    return hashlib.sha256(os.fsencode(os.path.basename(path))).hexdigest()[:16]

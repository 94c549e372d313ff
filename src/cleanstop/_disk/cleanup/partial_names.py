"""The names of partial files that ``keep_partial`` keeps.

Format 1: ``.cleanstop-partial-1-KEY-ID`` holds the bytes, with ``-STAMP`` added while a process works on it,
and ``.cleanstop-partial-1-KEY-ID.record`` says what they are. KEY stands for the final name.
"""

from __future__ import annotations

import re

from .owners import STAMP

PARTIAL_PREFIX = ".cleanstop-partial-1-"
PARTIAL_NAME = re.compile(
    rf"(?P<base>{re.escape(PARTIAL_PREFIX)}(?P<key>[0-9a-f]{{16}})-[0-9a-f]{{12}})(-(?P<owner>{STAMP})|(?P<record>\.record))?"
)

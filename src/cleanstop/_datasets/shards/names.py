"""What a pattern calls its shards and their marker."""

from __future__ import annotations

import os
from itertools import count

from ..._core.redact import redact
from ..._disk.target import StrPath, absolute, cloud_url, local_path
from ..._formats.names import CODEC_OF_SUFFIX, safe_name

_UNWRITTEN = ("7z", "lz4", "lzma", "zip")


class ShardNames:
    """The names of the shards and the marker, beneath the deepest ``folder`` that all shards share."""

    def __init__(self, pattern: StrPath, marker: str | None) -> None:
        self._pattern = cloud_url(pattern) or local_path(pattern, "pattern")
        try:
            samples = [self._pattern.format(number) for number in (0, 1, 10)]
        except (LookupError, ValueError, AttributeError, TypeError):
            samples = []
        if len(set(samples)) != 3:
            raise ValueError(
                f"pattern needs one field for the shard's number, as in 'part-{{:05}}.jsonl', not {self._pattern!r}. "
                "In an f-string, and for any other brace, double the braces."
            )
        differs = next(at for at in count() if samples[0][at : at + 1] != samples[1][at : at + 1])
        self._start = differs - len(os.path.basename(samples[0][:differs]))
        self.shown = samples[0][: self._start]
        self.in_cloud = cloud_url(pattern) is not None
        if self.in_cloud and self.shown.count("/") < 3:
            raise ValueError("pattern must have the shard's number in the object's name, not in the bucket's")
        self.folder = self.shown if self.in_cloud else absolute(self.shown or os.curdir)
        suffix = os.path.splitext(samples[0])[1][1:].lower()
        if suffix in _UNWRITTEN:
            raise ValueError(f"shards cannot be compressed as .{suffix}; end the pattern in .gz, .zst, .xz or .bz2")
        self.codec = CODEC_OF_SUFFIX.get(suffix)
        self.label = redact(self._pattern)
        self.pattern = self._pattern[len(self.shown.replace("{", "{{").replace("}", "}}")) :].replace(os.sep, "/")
        self.prefix = self.pattern.partition("{")[0]
        self.marker = None if marker is None else self._marker_name(marker)

    def _marker_name(self, marker: str) -> str:
        try:
            folder, name = os.path.split(marker)
            if folder and os.path.normpath(cloud_url(folder) or absolute(folder)) != os.path.normpath(self.folder):
                raise ValueError("it goes beside the shards, so give no other folder")
            return safe_name(name)
        except (ValueError, TypeError) as error:
            raise ValueError(f"marker must be a file's name, not {marker!r}: {error}") from None

    def shard(self, number: int) -> str:
        name = self._pattern.format(number)[self._start :].replace(os.sep, "/")
        if name == self.marker:
            raise ValueError(f"marker must not have the name of a shard, {name!r}")
        return name

    def url_of(self, name: str) -> str:
        return self.folder + name if self.in_cloud else os.path.join(self.folder, name)

    def shown_as(self, number: int) -> str:
        return redact(self.shown + self.shard(number))

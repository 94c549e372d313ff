"""A multipart upload that outlives its run, for ``keep_partial``.

Invariants: only an upload whose id is in our own record is resumed or aborted, and a stored part is kept only if its
ETag is the MD5 of the bytes that would be sent now.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import anyio

from ..._core.errors import SourceError
from ..._core.signals import logger
from ..._core.state import state_path
from ..._core.tasks import REMOTE_GRACE
from ..._core.threads import run_io, run_to_completion
from ..._disk.staging import write_file
from ..base import AlreadyExists, RestartDownload, TransientError
from ..stall import StallTimer
from .multipart import MultipartUpload, ObjectRequests, Part, digest_of
from .replies import elements, field

_MARK, _VERSION = "cleanstop_upload", 1


class ResumableUpload(MultipartUpload):
    """Of the local file ``path``. Its id is recorded as soon as it is known, so it also survives a kill."""

    def __init__(self, requests: ObjectRequests, metadata: Mapping[str, str], path: str, *, overwrite: bool) -> None:
        super().__init__(requests, metadata, overwrite=overwrite)
        self._name = _hashed([path, requests.label])
        self._made_with = _hashed(sorted(self.headers.items()))  # they hold the file's checksum
        self._etags: dict[int, str] = {}
        self._kept = False

    @property
    def _record(self) -> Path:
        return Path(state_path(f"uploads-{_VERSION}", f"{self._name}.json"))

    async def begin(self, timer: StallTimer) -> None:
        if earlier := await run_io(self._read):
            upload_id, made_with, keeps_checksums = earlier
            if made_with == self._made_with and await self._list_parts(upload_id):
                self.id, self._kept = upload_id, True
                self._keeps_checksums = keeps_checksums  # the store wants each part as the upload was begun
                return
            await self._abort(upload_id, anyio.current_time() + REMOTE_GRACE)
        await super().begin(timer)
        await run_to_completion(self._write)

    async def _list_parts(self, upload_id: str) -> bool:
        """False if the upload is gone, or may not be listed."""
        etags: dict[int, str] = {}
        while True:
            last = max(etags, default=0)
            try:
                reply = await self._requests.send("GET", {"part-number-marker": str(last), "uploadId": upload_id})
            except TransientError:
                raise
            except SourceError:
                return False
            etags |= {int(field(each, "PartNumber")): field(each, "ETag") for each in elements(reply.text, "Part")}
            if field(reply.text, "IsTruncated") != "true" or max(etags, default=0) == last:
                self._etags = etags
                return True

    async def send_part(self, number: int, part: Part, timer: StallTimer) -> None:
        etag = self._etags.pop(number, None)
        if etag and etag.strip('"') == (await digest_of(part, "md5")).hex():
            self._note_part(number, etag, await self._digests(part))
        else:
            await super().send_part(number, part, timer)

    def _upload_error(self, error: SourceError) -> Exception:
        meaning = super()._upload_error(error)
        if isinstance(meaning, AlreadyExists | RestartDownload):
            self._kept = False
        return meaning

    async def clean_up(self, completed: bool, seconds: float) -> None:
        await super().clean_up(completed or self._kept, seconds)
        if self.id is not None and (completed or not self._kept):
            await run_to_completion(self._forget)

    def _read(self) -> tuple[str, str, bool] | None:
        with suppress(OSError, RuntimeError, ValueError, KeyError, TypeError):
            fields = json.loads(self._record.read_bytes())
            if fields[_MARK] == _VERSION and fields["id"]:
                # In 0.2.0 that took an option, and its records do not say.
                by_option = self._keeps_checksums and bool(self._requests.bucket.settings.get("checksum_algorithm"))
                return str(fields["id"]), str(fields["made_with"]), bool(fields.get("checksums", by_option))
        return None

    def _write(self) -> None:
        fields = {_MARK: _VERSION, "id": self.id, "made_with": self._made_with, "checksums": self._keeps_checksums}
        content = json.dumps(fields).encode()
        try:
            self._record.parent.mkdir(parents=True, exist_ok=True)
            write_file(self._record, content, mode=0o600)
        except (OSError, RuntimeError) as error:
            logger.warning(
                "%s cannot be resumed: %s. Set XDG_STATE_HOME to a folder that can be written.",
                self._requests.label,
                error,
            )
        else:
            self._kept = True

    def _forget(self) -> None:
        with suppress(OSError, RuntimeError):
            self._record.unlink()


def _hashed(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()

"""A staged file whose every byte is counted."""

from __future__ import annotations

import os
import threading
from functools import partial
from typing import Any

from .locks import retry_if_locked
from .space.floor import full_disk_as_space_error
from .space.quota import Space
from .staging import StagedFile
from .target import Target


class CountedFile(StagedFile):
    """``what`` names the file in errors. Once committed, its bytes count against ``keeper``."""

    def __init__(self, space: Space, what: str, *, durable: bool = True, keeper: Space | None = None) -> None:
        super().__init__(durable=durable)
        self.space = space
        self.what = what
        self.keeper = keeper
        self._growing = threading.Lock()

    def create(self, folder: str, **options: Any) -> None:
        with full_disk_as_space_error(self.what):
            self.space.create_entry(folder, self.what, partial(super().create, folder, **options))

    def grow(self, size: int) -> None:
        with self._growing:
            if size > self.space.used:
                self.space.take(size - self.space.used, self.what)

    def write_some(self, offset: int, data: memoryview) -> int:
        self.grow(offset + len(data))
        with full_disk_as_space_error(self.what):
            return self.space.above_floor(self.folder, len(data), self.what, partial(super().write_some, offset, data))

    def truncate(self, size: int) -> None:
        self.space.check_quota(size - self.space.used, self.what)
        with full_disk_as_space_error(self.what):
            retry_if_locked(os.ftruncate, self.fd, size)
        self.space.take(size - self.space.used, self.what)

    def commit(self, target: Target, **options: Any) -> None:
        if not self.space.used and self.fd >= 0:  # an empty file: no write has looked at the floor
            self.space.check_disk(target.folder, 0, self.what)
        try:
            with full_disk_as_space_error(self.what):
                super().commit(target, **options)
        finally:
            if self.committed:
                self.space.settle(self.keeper, target.old.st_size if target.old else 0)

    def discard(self, after: BaseException | None = None) -> None:
        try:
            super().discard(after)
        finally:
            self.space.release()

"""The file of a ``temp_file(delete=False)``, which stays under the name that it had from the start.

A temp name would be swept once its owner has ended. So the file has an ordinary name, and until it is kept an empty
marker with a temp name stands beside it. Whatever disposes of the marker removes the file too.
"""

from __future__ import annotations

import os

from ..._core.threads.stop import check_cancelled
from .. import system
from ..cleanup import leftovers
from ..cleanup.removal import remove_any
from ..locks import retry_if_locked
from ..space.quota import space_at
from ..staging import StagedFile


class KeepableFile(StagedFile):
    temp_kind = "m"
    _marker: str | None = None

    def _open_named(self, mode: int, suffix: str = "") -> None:
        super()._open_named(mode, suffix)  # the marker comes first, so that the file is never without it
        assert self.path is not None
        self._marker = self.path
        self.close()
        self.path = leftovers.take_over(leftovers.marked_file(self._marker))
        self.fd = retry_if_locked(os.open, self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL | system.O_BINARY, mode)

    def keep(self) -> None:
        """Let the file, which is complete and closed, stay where it is."""
        assert self.path is not None and self._marker is not None
        check_cancelled()
        remove_any(self._marker)
        leftovers.forget(self._marker)
        leftovers.forget(self.path)
        self.committed = True
        self.space.settle(space_at(self.path), 0, self.path)

    def discard(self, after: BaseException | None = None) -> None:
        try:
            super().discard(after)
        finally:
            if self._marker is not None:
                leftovers.discard(self._marker, after)

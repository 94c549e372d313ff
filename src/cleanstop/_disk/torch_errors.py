"""The real cause of a failed ``torch.save``.

When a write fails or is stopped, torch still tries to finish its archive, and raises "unexpected pos" from that.
Given a path, it writes from C++, and does not say why a write failed.
"""

from __future__ import annotations

import errno
import os
import traceback
from collections.abc import Iterator

from .._core.contexts import contextmanager
from .._core.tasks import reraise
from .space.floor import SMALL, raise_if_disk_full
from .system import disk_space


@contextmanager
def unmasking_torch_errors(folder: str | None = None, what: str = "") -> Iterator[None]:
    """Raise the error that torch's own has hidden. With ``folder``, a full disk there raises ``SpaceError``."""
    try:
        yield
        return
    except Exception as error:
        cause: BaseException = error
        while cause.__context__ is not None and _raised_in_torch(cause, "__exit__"):
            cause = cause.__context__
        if folder is not None and isinstance(cause, RuntimeError) and _raised_in_torch(cause, "save", "_save"):
            free, total = disk_space(folder)
            if total and free < SMALL:
                raise_if_disk_full(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), what)
        if folder is not None and isinstance(cause, OSError):
            raise_if_disk_full(cause, what)
        if cause is error:
            raise
    reraise(cause)


def _raised_in_torch(error: BaseException, *functions: str) -> bool:
    return any(
        frame.f_globals.get("__name__") == "torch.serialization" and frame.f_code.co_name in functions
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )

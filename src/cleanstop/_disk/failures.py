"""What an error from the disk says: the path, the step that failed, and whether the new content is in place."""

from __future__ import annotations

import errno

from .._core.errors import SpaceError, add_note
from .floor import raise_if_disk_full

_OUTCOME = "; the new content is "
# What bucket mounts answer to the rename of a folder. gcsfuse gives EMFILE beyond its limit on the files in one.
_NO_FOLDER_RENAME = (errno.EXDEV, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMFILE)


def name_step(error: OSError, path: str, step: str, *, in_place: bool = False) -> None:
    """Complete ``error``, which the caller then raises. A full disk raises ``SpaceError`` from here."""
    if isinstance(error, SpaceError | FileExistsError) or error.strerror is None or _OUTCOME in error.strerror:
        return
    outcome = "in place, but may not outlast a power cut" if in_place else "not in place"
    if not in_place:
        try:
            raise_if_disk_full(error, path)
        except SpaceError as full:
            add_note(full, f"cleanstop: it failed while {step}{_OUTCOME}{outcome}")
            raise
    error.strerror = f"{error.strerror} while {step}{_OUTCOME}{outcome}"
    error.args = (error.errno, error.strerror)  # a pickle is made of these
    error.filename = path  # not a temp name, which the user never chose
    del error.filename2


def advise_on_folder_rename(error: OSError) -> None:
    if error.errno in _NO_FOLDER_RENAME:
        error.strerror = f"This filesystem cannot rename folders ({error.strerror})"
        add_note(
            error,
            "cleanstop: a folder cannot appear whole here. Write it to a local disk, and upload it with a marker; "
            "for checkpoints, give this place as their remote.",
        )

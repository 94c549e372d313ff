"""What a call left behind: names, handles, connections and late writes."""

import gc
import os
import re
import socket
import stat
from contextlib import suppress
from pathlib import Path

import anyio

_PROC = "/proc/self/fd"
_HAS_PROC = os.path.isdir(_PROC) and os.name == "posix"


def names_under(folder):
    """Every file and folder beneath `folder`, hidden ones too, as sorted relative POSIX paths."""
    return sorted(
        Path(parent, name).relative_to(folder).as_posix()
        for parent, folders, files in os.walk(folder)
        for name in folders + files
    )


def open_files(folder):
    """What this process holds open beneath `folder`. On Linux that includes files with no name."""
    root = os.path.realpath(folder)
    if _HAS_PROC:
        return sorted(path for path in descriptors().values() if f"{path}/".startswith(f"{root}/"))
    held = set()
    for fd in range(3, 512):
        with suppress(OSError):
            status = os.fstat(fd)
            if stat.S_ISREG(status.st_mode):
                held.add((status.st_dev, status.st_ino))
    found = []
    for name in names_under(root):
        with suppress(OSError):
            status = os.stat(path := os.path.join(root, name))
            if (status.st_dev, status.st_ino) in held:
                found.append(path)
    return found


def open_sockets(port):
    """The local addresses of this process's sockets that are connected to `port`.

    The server's own sockets do not count. Nor does one that the server has reset, which has no peer.
    """
    if _HAS_PROC:
        numbers = [fd for fd, target in descriptors().items() if target.startswith("socket:")]
    else:
        candidates = gc.get_referrers(socket.socket, *socket.socket.__subclasses__())  # an object refers to its class
        numbers = {each.fileno() for each in candidates if issubclass(type(each), socket.socket)}
    found = []
    for number in numbers:
        # Another thread may close any of them meanwhile. Borrowing the number leaves it untouched.
        with suppress(OSError, ValueError):
            borrowed = socket.socket(fileno=number)
            try:
                if borrowed.family in (socket.AF_INET, socket.AF_INET6) and borrowed.getpeername()[1] == port:
                    found.append(borrowed.getsockname())
            finally:
                borrowed.detach()
    return found


def snapshot(folder):
    """The names beneath `folder`, with each one's size and time of last change."""
    found = dict.fromkeys(names_under(folder))
    for name in found:
        with suppress(FileNotFoundError):
            status = os.lstat(os.path.join(folder, name))
            found[name] = (status.st_size, status.st_mtime_ns)
    return found


async def assert_no_later_write(folder, wait=0.002):
    """Fail if anything beneath `folder` changes while the loop and its threads run on for `wait` seconds."""
    before = snapshot(folder)
    await anyio.sleep(wait)
    after = snapshot(folder)
    assert after == before, f"{folder} changed after the call ended: {before} became {after}"


def descriptors():
    """What each of this process's descriptors leads to, on Linux."""
    found = {}
    for name in os.listdir(_PROC):
        with suppress(OSError):
            found[int(name)] = os.readlink(f"{_PROC}/{name}")
    return found


# The stored format of a temp name, up to its suffix.
TEMP_NAME = re.compile(r"\.cleanstop-1-[ta]-(?P<owner>[0-9a-f]+(?:_[0-9a-f]+){3})-[0-9a-f]{12}")

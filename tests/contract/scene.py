"""What a row works with: files, servers and user's functions, any one of which can hold the call up."""

import itertools
import os
import socket
import threading
import time
from collections import Counter
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import cached_property
from types import SimpleNamespace

import anyio
from support import names_under, open_files, open_sockets
from support.disk import threads_at_work
from support.hub import MockHub, Reply
from support.leaks import TEMP_NAME, descriptors

from cleanstop import Source, check_cancelled, retrying

from . import loop
from .store import serving

PATIENCE = 20
"""Seconds until a wait that nothing has ended counts as a fault. No test that passes waits for them."""

CONTENT = b"id,label\n" * 20
POLICY_HOOKS = ("on_retry", "cleanup", "on_giveup")
# The test's own servers, and the idle workers that a pool keeps for a while.
_SERVER_THREADS = ("serve_forever", "process_request_thread")
_POOL_THREADS = ("cleanstop", "asyncio_", "Trio thread", "AnyIO worker")


class OwnError(Exception):
    """The user's own error, which nothing retries."""


class Scene:
    """The first arrival at `place` is held there, or each at a policy's hook. With no place, all runs to its end.

    Attributes:
        count: How many items a row with `many=True` gets.
        damage: How many times each file has a byte changed on its way to or from a server.
        faults: What went wrong in a thread or task whose errors do not reach the test.
        clean_up: What the user's `finally` does. It always awaits under a shield. With "awaits" it then awaits without
            one and must get to its end, and with "is cancelled" that wait must be cancelled.
            With "may be cut", not even the shield need hold.
        leaving: The block is about to be left, so its body takes only one item.
        sibling_fails: The first item fails once another is held.
    """

    def __init__(self, folder, disk, *, blocking, place=None):
        self.folder = folder
        self.blocking = blocking
        self.place = place
        self.count = 2
        self.damage = 0
        self.faults = []
        self.clean_up = "shielded"
        self.sibling_fails = False
        self.armed = False
        self.reached = threading.Event()
        self.released = threading.Event()
        self.on_arrival = lambda: None
        self.leaving = False
        self._made = {}
        self._watchers = []
        self._lock = threading.RLock()
        self._leases = []
        self._numbers = itertools.count()
        self._ports = []
        self._servers = ExitStack()
        self.temp = folder / "temp"
        self.temp.mkdir(parents=True)
        if place == "disk":
            for operation in ("write", "rename", "remove"):
                disk.before(operation, lambda call: self._hold_briefly("disk"))

    def close(self):
        self.released.set()
        self._servers.close()

    def once(self, make, *args, **kwargs):
        """`make(...)`, the same object for each call in this scene."""
        if make not in self._made:
            self._made[make] = make(*args, **kwargs)
        return self._made[make]

    # Files

    def new(self, name=""):
        """A path at which there is nothing yet."""
        return self.folder / f"{next(self._numbers)}{name}"

    def file(self, content=CONTENT):
        path = self.new(".csv")
        path.write_bytes(content)
        return path

    def awaited_file(self):
        """A file that exists, unless the call is to be held."""
        return self.new() if self.place else self.file()

    def tree(self, count=None):
        """A folder with a file for each item."""
        path = self.new()
        path.mkdir()
        for number in range(self.count if count is None else count):
            (path / f"{number}.csv").write_bytes(CONTENT)
        return path

    # Servers

    @cached_property
    def store(self):
        store = self._servers.enter_context(serving(self._hold_server))
        self._ports.append(store.server_port)
        store.damage = self.damage
        if self.place in POLICY_HOOKS:
            store.refusal = 503
        if self.place == "refusal":
            store.refusal = 403
        return store

    @property
    def s3(self):
        """The keywords that lead to the bucket."""
        keys = {"access_key_id": "dummy", "secret_access_key": "dummy"}
        return {"store_options": {"endpoint": self.store.url, "region": "us-east-1", **keys}}

    def url(self, content=CONTENT, name=".csv"):
        """The URL of a new file on the web server."""
        key = f"{next(self._numbers)}{name}"
        self.store.objects[key] = content
        return f"{self.store.url}/{key}"

    def new_url(self, name=""):
        return f"{self.store.url}/{next(self._numbers)}{name}"

    def object(self):
        return self.url().replace(self.store.url, "s3://bucket")

    def new_object(self, name=""):
        return f"s3://bucket/{next(self._numbers)}{name}"

    def prefix(self, content=CONTENT, name="part.csv"):
        """A folder in the bucket, with an object for each item."""
        folder = self.new().name
        self.store.objects.update({f"{folder}/{number}/{name}": content for number in range(self.count)})
        return f"s3://bucket/{folder}/"

    @cached_property
    def _hub(self):
        hub = self._servers.enter_context(MockHub())
        self._ports += [int(url.rpartition(":")[2]) for url in (hub.url, hub.storage_url)]
        gate = SimpleNamespace(wait=self._hold_server, set=self.released.set)
        status = 503 if self.place in POLICY_HOOKS else 403 if self.place == "refusal" else None
        for number in range(self.count if self.damage else 0):
            hub.fail("resolve", match=f"/{number}.csv", times=self.damage, corrupt=True)
        hub.fail("resolve", times=float("inf"), cut=1, hold=gate, reply=status and Reply(status))
        return hub

    def transfers(self):
        """With `damage`, how often each file has been sent."""
        from_hub = self._hub.seen("resolve") if "_hub" in vars(self) else []
        return self.store.transfers + Counter(request.target for request in from_hub)

    def repo(self):
        """The keywords for a new repository on the Hub, with a file for each item."""
        name = f"user/model{self.new().name}"
        self._hub.commit(name, {f"{number}.csv": b"%d,cat\n" % number for number in range(self.count)})
        return {"repo_id": name, "endpoint": self._hub.url, "token": self._hub.token, "cache_dir": self.new()}

    # The user's code

    def source(self):
        if self.place == "from_stream":
            return Source.from_stream(lambda offset: self.generate("from_stream", [CONTENT] * 2), self.new(".csv").name)
        return self.url()

    def sources(self):
        sources = [self.source() for _ in range(self.count)]
        if self.sibling_fails:
            sources[0] = Source.from_stream(self._failing_stream, "failing.csv")
        return self.generate("sources", sources) if self.place == "sources" else sources

    def items(self):
        numbers = range(self.count)
        return self.generate("items", numbers) if self.place == "items" else numbers

    async def generate(self, place, items):
        """An async generator that can be held after its first item."""
        async with self._lease(place):
            for item in items:
                yield item
                await self._hold_task(place)

    def rows(self, start=0):
        """A generator of the row's own kind, async or plain."""
        if not self.blocking:
            return self.generate("function", [CONTENT] * self.count)
        return (self.plain_function() or CONTENT for _ in range(self.count))

    @property
    def function(self):
        """A function of the row's own kind, async or plain."""
        return self.plain_function if self.blocking else self.async_function

    @property
    def failing_function(self):
        def fail():
            raise ConnectionResetError

        async def fail_async():
            fail()

        return fail if self.blocking else fail_async

    @property
    def attempt(self):
        """`function`, or one that fails if a policy's hook is to be called."""
        return self.failing_function if self.place in POLICY_HOOKS else self.function

    async def async_function(self, item=None):
        if self.sibling_fails and item == 0:
            await self._fail_as_sibling()
        await self.hook("function")()

    def plain_function(self, item=None, *, place="function"):
        self._leases.append(place)
        try:
            self._hold_thread(place)
        finally:
            self._leases.remove(place)

    def thread_function(self, item=None):
        """A plain function that cleanstop runs in a thread."""
        self.plain_function(place="thread")

    def hook(self, place, result=None):
        async def hook(*args):
            async with self._lease(place):
                await self._hold_task(place)
            return result

        return hook

    def policy(self):
        hooks = {self.place: self.hook(self.place)} if self.place in POLICY_HOOKS else {}
        return retrying(attempts=2, wait=0, **hooks)

    def keywords(self):
        """The argument that passes the hook at which the call is held."""
        if self.place == "transform":
            return {"transform": self._transform}
        if self.place in ("headers", "on_event"):
            return {self.place: self.hook(self.place, result={})}
        return {}

    async def body(self):
        """The code inside a block."""
        if self.blocking:
            self._hold_thread("body")
        else:
            await self.hook("body")()

    async def _transform(self, chunks):
        async with self._lease("transform"):
            async for chunk in chunks:
                await self._hold_task("transform")
                yield chunk

    async def _failing_stream(self, offset):
        yield await self._fail_as_sibling()

    async def _fail_as_sibling(self):
        await self.until_reached()
        raise OwnError

    @asynccontextmanager
    async def _lease(self, place):
        """Stands for a database's cursor, which takes a round trip to close if it is stopped midway."""
        self._leases.append(place)
        try:
            yield
        except BaseException as error:
            await self._close_lease(place, error)
            raise
        finally:
            self._leases.remove(place)

    async def _close_lease(self, place, error):
        clean_up = self.clean_up
        if clean_up == "is cancelled" and not isinstance(error, anyio.get_cancelled_exc_class()):
            clean_up = "shielded"
        try:
            with anyio.CancelScope(shield=clean_up != "awaits"):
                await anyio.lowlevel.checkpoint()
                await anyio.sleep(0.002)
        except BaseException:
            if clean_up != "may be cut":
                self.faults.append(f"the clean-up of {place} was cut short")
            raise
        if clean_up == "is cancelled":
            await anyio.sleep(PATIENCE)
            self.faults.append(f"the cancelled scope did not reach the clean-up of {place}")

    # Holding

    def when_reached(self, fn):
        """Have this loop call `fn` once the call is held."""
        schedule = loop.scheduler()
        with self._lock:
            if not self.reached.is_set():
                self._watchers.append(lambda: schedule(fn))
                return
        schedule(fn)

    async def until_reached(self):
        if loop.running() == "plain":
            assert self.reached.wait(PATIENCE), f"the call never came to {self.place}"
            return
        event = anyio.Event()
        self.when_reached(event.set)
        with anyio.move_on_after(PATIENCE):
            await event.wait()
        assert event.is_set(), f"the call never came to {self.place}"

    def arrives(self, place):
        """Whether this is the arrival that is held."""
        self.on_arrival()
        with self._lock:
            if not self.armed or place != self.place or self.reached.is_set():
                return False
            self.reached.set()
        for watcher in self._watchers:
            watcher()
        return True

    async def _hold_task(self, place):
        # Where a policy's hooks are called, every item fails. One that went on would end the call with its error.
        if self.arrives(place) or place in POLICY_HOOKS:
            await anyio.sleep(PATIENCE)
            self.faults.append(f"{place} was never cancelled")

    def _hold_thread(self, place):
        if self.arrives(place):
            self.wait_in_thread()

    def wait_in_thread(self):
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            check_cancelled()
            time.sleep(0.001)
        self.faults.append("the thread was never cancelled")

    def _hold_server(self):
        if self.place == "commit":
            self._hold_briefly("commit")
        elif self.arrives("server") and not self.released.wait(PATIENCE):
            self.faults.append("the call went on waiting for the server")

    def _hold_briefly(self, place):
        """What cannot be interrupted goes on as soon as the cancellation has been asked for."""
        if self.arrives(place):
            asked = threading.Event()
            self.schedule(asked.set)  # queued behind the watchers
            asked.wait(PATIENCE)

    # What is left

    def begin(self):
        """Note what exists before the call. Call it on the loop."""
        self.schedule = loop.scheduler()
        self._before = self._in_use()

    def added(self):
        """The descriptors, threads, tasks and temp files that exist now, and did not at the beginning."""
        return {kind: found - self._before[kind] for kind, found in self._in_use().items()}

    def assert_nothing_left(self):
        assert not self._leases, f"the user's code is still running or was not closed: {self._leases}"
        assert not self.faults, self.faults
        assert not threads_at_work(), "a thread is still at work"
        assert not self._cut_files(), "a part of a file is left"
        added = self.added()
        added["threads"] = {thread for thread in added["threads"] if not thread.name.startswith(_POOL_THREADS)}
        if [target for _, target in added["descriptors"]] == [os.devnull]:  # uvloop's spare, from its first socket on
            added["descriptors"].clear()
        left = {kind: found for kind, found in added.items() if found}
        assert not left, f"left behind: {left}"

    def stored(self):
        """How many names there are on the disk, and in the bucket."""
        return len(names_under(self.folder)), len(self.store.objects)

    def _cut_files(self):
        files = {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}
        return [
            path for path, content in files.items() if 0 < len(content) < len(CONTENT) and CONTENT.startswith(content)
        ]

    def _in_use(self):
        names = names_under(self.folder)
        return {
            "descriptors": self._descriptors(),
            "threads": {each for each in threading.enumerate() if not any(s in each.name for s in _SERVER_THREADS)},
            "tasks": loop.tasks(),
            "temp files": {name for name in names if name.startswith("temp/") or TEMP_NAME.search(name)},
        }

    def _descriptors(self):
        if not os.path.isdir("/proc/self/fd"):
            return {*open_files(self.folder), *(each for port in self._ports for each in open_sockets(port))}
        return {(fd, target) for fd, target in descriptors().items() if self._is_clients(fd, target)}

    def _is_clients(self, fd, target):
        if not target.startswith("socket:"):
            return True
        with suppress(OSError, ValueError):  # a server's thread may have closed it meanwhile
            borrowed = socket.socket(fileno=fd)
            try:
                return borrowed.family != socket.AF_INET or borrowed.getsockname()[1] not in self._ports
            finally:
                borrowed.detach()
        return False

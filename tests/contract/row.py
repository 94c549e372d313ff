"""What a row of the table says, and how it is run."""

import inspect
import pkgutil
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cached_property, partial

import cleanstop
from cleanstop import run_in_thread, sync

from . import loop
from .scene import POLICY_HOOKS

# The parameters that take a user's async code, and the places that each gives.
_HOOKS = {"headers": ["headers"], "on_event": ["on_event"], "transform": ["transform"], "retry": POLICY_HOOKS}
# No async code of the user's runs at these.
OUTSIDE = ("server", "commit", "disk", "start", "queue", "thread")


@dataclass(frozen=True, eq=False)
class Row:
    """One use of one public name.

    Attributes:
        name: As in `public_api.txt`, after "cleanstop.".
        start: Takes what `name` names and the scene, and makes the call. A special method's object stands for it.
        pair: The same object for a row and its twin.
        at: The places where the call can be held, with spaces between. "server" and "disk" are in the middle of a
            reply or a write, "queue" is a wait that lasts, and "start" is for a call that waits for none of these.
            "commit" is the reply to a request that stores an object, which a cancellation waits for.
            The others are the user's code: see `Scene`. A block's body, and the hooks in the signature, are added.
        use: What a block's body does with what it is given.
        of: Makes the object that has the method, once for each scene.
        inside: Takes `cleanstop` or `cleanstop.sync` and the scene, and gives the block whose object has the method.
        many: It takes `scene.count` items.
        background: The block works while its body does something else.
        opens_first: Its body begins only once the first bytes have come, so after the first call of most hooks.
        unused: Parameters for hooks that this use never calls.
        label: Tells the rows of one name apart.
        heeds_deadlines: It begins no wait that a cleanstop time-out would end, so none can stop it there.
        slow: Each call starts a process.
    """

    name: str
    start: Callable
    blocking: bool
    is_block: bool
    pair: object
    at: str = ""
    use: Callable | None = None
    of: Callable | None = None
    inside: Callable | None = None
    many: bool = False
    background: bool = False
    opens_first: bool = False
    unused: str = ""
    label: str = ""
    heeds_deadlines: bool = False
    slow: bool = False

    def __str__(self):
        twin = "plain" if self.blocking and "sync" not in self.name.lower() else ""
        return "-".join(filter(None, [self.name, twin, self.label.replace(" ", "_")]))

    @cached_property
    def places(self):
        hooks = [place for name in self._hook_parameters() for place in _HOOKS[name]]
        return [*self.at.split(), *hooks, *["body"] * self.is_block]

    def _hook_parameters(self):
        if self.name.endswith("__"):
            return []
        parameters = inspect.signature(self._named()).parameters
        return [name for name in _HOOKS if name in parameters and name not in self.unused.split()]

    def _named(self):
        return pkgutil.resolve_name(f"cleanstop.{self.name}")

    async def enter(self, scene, stack):
        """Make the call. A block is entered on `stack`, and what it gives is returned."""
        target = await self._target(scene, stack)
        keywords = scene.keywords()
        if scene.place in POLICY_HOOKS and "retry" in self._hook_parameters():
            keywords["retry"] = scene.policy()
        scene.armed = True
        scene.arrives("start")
        scene.arrives("queue")
        started = self.start(partial(target, **keywords) if keywords else target, scene)
        return await (self._open(started, stack) if self.is_block else settled(started))

    async def use_block(self, given, scene):
        if self.use:
            await settled(self.use(given, scene))

    async def perform(self, scene):
        """Run the row from start to end, in this thread."""
        async with AsyncExitStack() as stack:
            given = await self.enter(scene, stack)
            if self.is_block:
                await self.use_block(given, scene)
                await scene.body()

    async def run(self, scene):
        """`perform`, but on a loop a blocking row goes to a thread."""
        if self.blocking and loop.running() != "plain":
            await run_in_thread(lambda: loop.without_loop(self.perform(scene)))
        else:
            await self.perform(scene)

    async def _target(self, scene, stack):
        if self.inside:
            owner = await self._open(self.inside(sync if self.blocking else cleanstop, scene), stack)
        elif self.of:
            owner = scene.once(self.of, scene)
        else:
            return self._named()
        method = self.name.rpartition(".")[2]
        return owner if method.startswith("__") else getattr(owner, method)

    async def _open(self, block, stack):
        return stack.enter_context(block) if self.blocking else await stack.enter_async_context(block)


async def settled(value):
    return await value if inspect.isawaitable(value) else value


def _rows(name, twin, start, **details):
    names = [(name, False), (twin, True)]
    pair = object()
    return [Row(each, start, blocking, pair=pair, **details) for each, blocking in names if each]


def call(name, twin, start, **details):
    """The rows of an async function and its blocking twin. Either may be None."""
    return _rows(name, twin, start, is_block=False, **details)


def block(name, twin, start, **details):
    """The rows of an `async with` block and its blocking twin. Either may be None."""
    return _rows(name, twin, start, is_block=True, **details)

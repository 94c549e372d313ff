"""One file from its source or a mirror: attempts, fresh starts, and a second chance for wrong bytes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NoReturn, TypeVar

from ..._backends.base import Backend, RestartDownload, Version
from ..._core.errors import ChecksumError, SourceChanged, SourceError, add_note
from ..._core.tasks import reraise
from ..._formats.checksums import Digest
from ..context import Context
from ..retries import Rewind, file_schedule, retried
from ..source import Source
from .range_checks import ServerCapabilities, size_error, web_page_error
from .resume import Resumer, Sink

T = TypeVar("T")


class Fetch:
    resumer: Resumer

    def __init__(self, context: Context, source: Source, name: str) -> None:
        self.context = context
        self.source = source
        self.name = name
        self.schedule = file_schedule(context.settings, str(source))
        self.wanted: Callable[[Version], bool] = lambda version: True
        self._locations = [source.url, *source.mirrors]
        self._label = str(source)
        self._errors: list[Exception] = []
        self._habits = ServerCapabilities()
        self._furthest = 0
        self._announced = 1
        self._free_start = True
        self._second_chance = True

    def into(self, sink: Sink) -> Resumer:
        """Send the bytes, from the start, to ``sink`` when ``run`` is next awaited."""
        self.resumer = Resumer(self.context, self.source, sink, self.wanted, self._habits)
        return self.resumer

    async def run(self) -> None:
        """Fill the sink from the first location that works."""
        while True:
            try:
                store = self.context.store(self.source, self._locations[0], self.name)
                self._label = store.label
                await self.context.wait_for_host(store.host)  # here too, where it costs no attempt its time
                return await retried(self.schedule, partial(self._attempt, store))
            except (SourceError, SourceChanged, ChecksumError) as error:
                self._next_location(error)
                self.resumer.distrust()

    async def _attempt(self, store: Backend) -> None:
        resumer = self.resumer
        if self.schedule.attempt > self._announced:
            self._announced = self.schedule.attempt
            await self.context.emit(resumer.event("retry"))
        while True:
            try:
                return await resumer.attempt(store)
            except RestartDownload as error:
                resumer.forget()
                if not error.changed:
                    self._habits.distrust_ranges()
                # Learning that old bytes are of no use is not a failure, once in each attempt.
                self._free_start = not self._free_start
                if self._free_start:
                    raise
            except Rewind:
                raise
            except BaseException:
                self._free_start = True
                if resumer.received > self._furthest:
                    self._furthest, self.schedule.spent = resumer.received, 0
                raise

    def verify(self, digest: Digest) -> None:
        expected = self.source.checksum
        if self.source.size not in (None, digest.size):
            raise size_error(self._label, self.source.size, digest.size)
        if expected not in (None, digest.checksum):
            raise ChecksumError(
                f"{self._label} has the checksum {digest.checksum}, not the expected {expected}. Either the file or "
                "the checksum is out of date, or the file was damaged on its way.",
                expected,
                digest.checksum,
            )

    async def until_right(self, deliver: Callable[[], Awaitable[T]]) -> T:
        """Await ``deliver``, which calls ``into``, ``run`` and ``verify``. Wrong bytes get a second try."""
        while True:
            try:
                return await deliver()
            except Rewind:
                continue
            except ChecksumError as error:
                if not self._locations:
                    raise
                if self._second_chance and not self.resumer.web_page:
                    self._second_chance = False
                    self._start_afresh()
                else:
                    self._next_location(error)

    def _next_location(self, error: Exception) -> None:
        page = isinstance(error, ChecksumError) and self.resumer.web_page
        self._errors.append(web_page_error(self._label) if page else error)
        del self._locations[0]
        if not self._locations:
            self._give_up()
        self._habits = self.resumer.habits = ServerCapabilities()
        self._second_chance = True
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.schedule.attempt += 1
        self.schedule.spent = self._furthest = 0

    def _give_up(self) -> NoReturn:
        errors, self._errors = self._errors, []
        main = next((error for error in errors if isinstance(error, ChecksumError)), errors[0])
        for error in errors:
            if error is not main:
                add_note(main, f"also tried: {error}")
        reraise(main)

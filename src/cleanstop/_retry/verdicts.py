"""What a user's predicate answers: true or false, or if it is async, something to await for that.

Plain predicates are answered on the spot, so only a policy that has an async one needs an event loop.
"""

from __future__ import annotations

from collections.abc import Awaitable, Generator, Iterable, Iterator
from inspect import isawaitable
from types import CoroutineType
from typing import Any, TypeAlias

Verdict: TypeAlias = bool | Awaitable[bool]


class _Pending:
    """An ``any`` or ``all`` that has met an awaitable. Unlike a coroutine, it can close that without being started."""

    def __init__(self, first: Awaitable[object], rest: Iterator[object], decisive: bool) -> None:
        self.first = first
        self._rest = rest
        self._decisive = decisive

    def __await__(self) -> Generator[Any, None, bool]:
        return self._finish().__await__()

    async def _finish(self) -> bool:
        if bool(await self.first) is self._decisive:
            return self._decisive
        verdict = _until_decisive(self._rest, self._decisive)
        return verdict if isinstance(verdict, bool) else await verdict


def any_of(answers: Iterable[object]) -> Verdict:
    return _until_decisive(iter(answers), decisive=True)


def all_of(answers: Iterable[object]) -> Verdict:
    return _until_decisive(iter(answers), decisive=False)


def _until_decisive(answers: Iterator[object], decisive: bool) -> Verdict:
    for answer in answers:
        if type(answer) is not bool and isawaitable(answer):
            return _Pending(answer, answers, decisive)
        if bool(answer) is decisive:
            return decisive
    return not decisive


def without_waiting(answer: object, argument: str) -> bool:
    """The answer of the predicate ``argument``, for code that cannot await. An awaitable must not pass for true."""
    if type(answer) is not bool and isawaitable(answer):
        discard(answer)
        raise TypeError(
            f"`{argument}` is async, so it works only in a retry policy that is used from async code. Make the "
            "retried function `async def`, or the predicate a plain function."
        )
    return bool(answer)


def discard(answer: object) -> None:
    """Give up an answer that will not be awaited, which would otherwise warn of that."""
    while isinstance(answer, _Pending):
        answer = answer.first
    if isinstance(answer, CoroutineType):
        answer.close()

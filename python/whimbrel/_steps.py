"""Runs one description of a call in either way: blocking, or on an event loop.

The description is a generator that yields what it waits for, and is sent each value or thrown each
error. A timeout is thrown into it too, so that it can say what did not happen.
"""

from __future__ import annotations

import time
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

if TYPE_CHECKING:
    from whimbrel._core import Operation

T = TypeVar("T")

# It yields operations. On an event loop it may yield anything that can be awaited.
Steps: TypeAlias = Generator[Any, Any, T]


def just(operation: Operation[T]) -> Steps[T]:
    value: T = yield operation
    return value


def already(value: T) -> Steps[T]:
    yield from ()
    return value


class Done:
    """May be awaited, or not."""

    def __await__(self) -> Generator[Any, None, None]:
        return already(None)


def run_blocking(steps: Steps[T], timeout: float | None = None) -> T:
    deadline = None if timeout is None else time.monotonic() + timeout
    try:
        operation = next(steps)
        while True:
            try:
                value = operation.wait(None if deadline is None else deadline - time.monotonic())
            except BaseException as error:
                operation = steps.throw(error)
            else:
                operation = steps.send(value)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


async def run_async(steps: Steps[T], timeout: float | None = None) -> T:
    import asyncio

    deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
    try:
        operation = next(steps)
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    value = await operation
            except BaseException as error:
                operation = steps.throw(error)
            else:
                operation = steps.send(value)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]

"""The life that schedulers, workers and clusters share: started once, closed at the latest on exit."""

from __future__ import annotations

import atexit
import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar

from whimbrel._cluster.status import Status
from whimbrel._steps import Steps, run_async

if TYPE_CHECKING:
    import asyncio

    from whimbrel._core import Operation

EXIT_TIMEOUT_S = 10


class Closeable(Protocol):
    def close(self) -> Operation[None]: ...

    def closed(self) -> Operation[None]: ...


Handle = TypeVar("Handle", bound=Closeable)

# What is running. Like Dask's, it goes on when the user keeps no reference to it.
_running: set[Service[Any]] = set()


class Service(Generic[Handle]):
    """Something that runs on the extension's threads."""

    _started: Handle | None = None
    _starting: asyncio.Future[None] | None = None
    _is_closed = False

    def _launch(self) -> Operation[Handle]:
        raise NotImplementedError

    @property
    def status(self) -> Status:
        """Whether it has been started or closed through this object."""
        if self._is_closed:
            return Status.closed
        if self._started is not None:
            return Status.running
        return Status.created if self._starting is None else Status.starting

    @property
    def _handle(self) -> Handle:
        if self._started is None:
            raise RuntimeError(f"this {type(self).__name__} has not started: await it, or use 'async with'")
        return self._started

    def _adopt(self, handle: Handle) -> None:
        self._started = handle
        _running.add(self)

    def _closing(self) -> Operation[None] | None:
        self._is_closed = True
        _running.discard(self)
        return None if self._started is None else self._started.close()

    def _equip(self) -> Steps[None]:
        """Finishes the start, once it has its handle."""
        yield from ()

    def _starting_steps(self) -> Steps[None]:
        self._adopt((yield self._launch()))
        try:
            yield from self._equip()
        except BaseException as error:
            closing = self._closing()
            if closing and isinstance(error, Exception):
                yield closing
            raise

    async def _start(self) -> None:
        await run_async(self._starting_steps())
        if self._is_closed:
            await self._close()

    async def _close(self) -> None:
        if closing := self._closing():
            await closing

    async def start(self) -> Self:
        """Starts it, unless it has started. Awaiting the object itself does the same."""
        import asyncio

        if self._is_closed:
            raise RuntimeError(f"this {type(self).__name__} is closed")
        if self._started is None:
            if self._starting is None or self._starting.cancelled():
                self._starting = asyncio.ensure_future(self._start())
            await self._starting
        return self

    async def finished(self) -> None:
        """Waits until it has ended, whoever ends it."""
        await self._handle.closed()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.start().__await__()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self._close()


@atexit.register
def close_all() -> None:
    """Lets executors flush their output, and workers remove their folders."""
    for closing in [service._closing() for service in list(_running)]:
        if closing:
            closing.wait(EXIT_TIMEOUT_S)


os.register_at_fork(after_in_child=_running.clear)

"""The event loop on which an executor runs async tasks and calls, one for all as in Dask."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Coroutine
from typing import Any

from whimbrel import _interruptible


class EventLoop:
    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.asyncio_loop = self._runner.get_loop()
        self._stopped = asyncio.Event()
        # The loop itself holds its tasks only weakly.
        self._background: set[concurrent.futures.Future[Any]] = set()

    def run(self) -> None:
        """Runs on the calling thread until `stop`, then cancels what is left."""
        asyncio.set_event_loop(self.asyncio_loop)
        with self._runner:
            self._runner.run(self._stopped.wait())

    def stop(self) -> None:
        self.asyncio_loop.call_soon_threadsafe(self._stopped.set)

    def complete(self, coroutine: Coroutine[Any, Any, object]) -> object:
        """Waits for the coroutine from another thread. An interrupt of that thread cancels it."""
        future = asyncio.run_coroutine_threadsafe(_outcome(coroutine), self.asyncio_loop)
        try:
            value, error = _interruptible.result(future)
        finally:
            future.cancel()
        if error is not None:
            raise error
        return value

    def start(self, coroutine: Coroutine[Any, Any, object]) -> None:
        """Lets the coroutine run on. If it fails, the loop logs why."""
        future = asyncio.run_coroutine_threadsafe(_logging_failure(coroutine), self.asyncio_loop)
        self._background.add(future)
        future.add_done_callback(self._background.discard)


async def _outcome(coroutine: Coroutine[Any, Any, object]) -> tuple[object, BaseException | None]:
    """SystemExit and KeyboardInterrupt would otherwise end the loop for everyone."""
    try:
        return await coroutine, None
    except BaseException as error:
        return None, error


async def _logging_failure(coroutine: Coroutine[Any, Any, object]) -> None:
    _, error = await _outcome(coroutine)
    if error is not None and not isinstance(error, asyncio.CancelledError):
        context = {"message": "a function that was run with wait=False failed", "exception": error}
        asyncio.get_running_loop().call_exception_handler(context)

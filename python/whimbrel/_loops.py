"""Event loops on threads of their own, and calls into a loop from other threads."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from whimbrel import _interruptible
from whimbrel._options import Duration, seconds


class Loop:
    """An asyncio loop, with the methods of Tornado's that code calls on ``client.loop``, from any thread."""

    def __init__(self, loop: Any) -> None:
        self.asyncio_loop = loop
        self._tasks: set[Any] = set()

    def add_callback(self, callback: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.asyncio_loop.call_soon_threadsafe(self._call, callback, args, kwargs)

    def call_later(self, delay: float, callback: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.add_callback(self.asyncio_loop.call_later, delay, self._call, callback, args, kwargs)

    def _call(self, callback: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if hasattr(outcome := callback(*args, **kwargs), "__await__"):
            self._tasks.add(task := asyncio.ensure_future(outcome))
            task.add_done_callback(self._tasks.discard)


def unwrap(loop: Any) -> Any:
    """The asyncio loop in ours or in Tornado's."""
    return getattr(loop, "asyncio_loop", loop)


def start_loop() -> asyncio.AbstractEventLoop:
    """A new loop, which a thread runs until it is stopped."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            loop.run_forever()

    threading.Thread(target=serve, name="whimbrel-loop", daemon=True).start()
    return loop


def timed(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], timeout: Duration | None
) -> Any:
    """A coroutine that awaits the call, for at most ``timeout``."""
    timeout_s = seconds(timeout, "callback_timeout")

    async def call() -> Any:
        async with asyncio.timeout(timeout_s):
            return await func(*args, **kwargs)

    return call()


def sync(
    loop: Any, func: Callable[..., Any], *args: Any, callback_timeout: Duration | None = None, **kwargs: Any
) -> Any:
    """Runs the coroutine function on ``loop``, such as ``client.loop``, and returns its result."""
    if unwrap(loop) is asyncio._get_running_loop():
        raise RuntimeError("sync cannot block the loop that it runs on\nhint: await the function instead")
    outcome = asyncio.run_coroutine_threadsafe(timed(func, args, kwargs, callback_timeout), unwrap(loop))
    try:
        return _interruptible.result(outcome)
    finally:
        outcome.cancel()

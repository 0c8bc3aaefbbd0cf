"""Small public names of ``distributed`` that have no other home."""

from __future__ import annotations

import builtins
import enum
from collections.abc import Callable
from typing import Any

TimeoutError = builtins.TimeoutError


class Status(enum.Enum):
    """How a scheduler, worker or cluster stands. Ours are only created, starting, running or closed."""

    undefined = "undefined"
    created = "created"
    init = "init"
    starting = "starting"
    running = "running"
    paused = "paused"
    stopping = "stopping"
    stopped = "stopped"
    closing = "closing"
    closing_gracefully = "closing_gracefully"
    closed = "closed"
    failed = "failed"
    dont_reply = "dont_reply"


def sync(loop: Any, func: Callable[..., Any], *args: Any, callback_timeout: Any = None, **kwargs: Any) -> Any:
    """Runs the coroutine function on ``loop``, such as ``client.loop``, and returns its result."""
    import asyncio

    from whimbrel._options import seconds

    timeout = seconds(callback_timeout, "callback_timeout")
    if (loop := getattr(loop, "asyncio_loop", loop)) is asyncio._get_running_loop():
        raise RuntimeError("sync cannot block the loop that it runs on\nhint: await the function instead")

    async def call() -> Any:
        async with asyncio.timeout(timeout):
            return await func(*args, **kwargs)

    outcome = asyncio.run_coroutine_threadsafe(call(), loop)
    try:
        return outcome.result()
    finally:
        outcome.cancel()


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
        import asyncio

        if hasattr(outcome := callback(*args, **kwargs), "__await__"):
            self._tasks.add(task := asyncio.ensure_future(outcome))
            task.add_done_callback(self._tasks.discard)

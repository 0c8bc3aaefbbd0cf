"""What every part of the client stands on: its connection, and the choice to block or to await."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from whimbrel import _core
from whimbrel._options import Duration, seconds
from whimbrel._steps import Steps, run_async, run_blocking

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from whimbrel._output.echo import Echo


class _NotStarted:
    """Stands for the connection until the instance has one."""

    def __get__(self, client: object, owner: type | None = None) -> Any:
        return self if client is None else self._refuse()

    @staticmethod
    def _refuse() -> NoReturn:
        raise RuntimeError('the client has not started\nhint: write "await Client(..., asynchronous=True)"')


class Base:
    _connection: _core.Connection = _NotStarted()  # type: ignore[assignment]
    _asynchronous = False
    _timeout: float
    # Whether some of its tasks are to outlive it.
    _leaves_tasks = False
    # Where the client's methods are awaited: the user's loop, or one that `sync` started.
    _echo: Echo | None = None
    _loop: AbstractEventLoop | None = None

    def __init__(self) -> None:
        self._own_loop: AbstractEventLoop | None = None
        self._loop_lock = threading.Lock()
        self._versions_seen: set[frozenset[tuple[str, str]]] = set()

    @property
    def asynchronous(self) -> bool:
        """Whether the methods, called from here, return something to await instead of blocking."""
        if (loop := self._loop) is None:
            return self._asynchronous
        running = sys.modules["asyncio"]._get_running_loop()
        return running is loop or (self._asynchronous and not loop.is_running())

    def sync(
        self,
        func: Callable[..., Any],
        *args: Any,
        asynchronous: bool | None = None,
        callback_timeout: Duration | None = None,
        **kwargs: Any,
    ) -> Any:
        """Runs the coroutine function ``func`` where the client is asynchronous, and returns its result.

        If the client is asynchronous here already, it returns something to await instead.
        """
        import asyncio

        timeout = seconds(callback_timeout, "callback_timeout")

        async def call() -> Any:
            async with asyncio.timeout(timeout):
                return await func(*args, **kwargs)

        if self.asynchronous if asynchronous is None else asynchronous:
            return call()
        if (loop := self._event_loop()) is asyncio._get_running_loop():
            raise RuntimeError("sync cannot block the loop that it runs on\nhint: await the function instead")
        outcome = asyncio.run_coroutine_threadsafe(call(), loop)
        try:
            return outcome.result()
        finally:
            outcome.cancel()

    def _run(self, steps: Steps[Any], asynchronous: bool | None = None, timeout: float | None = None) -> Any:
        """The value of ``steps``, or a coroutine for it where the client is asynchronous."""
        if self.asynchronous if asynchronous is None else asynchronous:
            return self._run_async(steps, timeout)
        try:
            return run_blocking(steps, timeout)
        finally:
            self._report_events()

    async def _run_async(self, steps: Steps[Any], timeout: float | None) -> Any:
        try:
            return await run_async(steps, timeout)
        finally:
            self._report_events()

    def _started(self) -> None:
        """Called once the client is connected. A mixin that extends it calls ``super()``."""

    def _closing(self) -> None:
        """Called once, before the connection closes. A mixin that extends it calls ``super()``."""

    def _event_loop(self) -> AbstractEventLoop:
        import asyncio

        def serve(loop: AbstractEventLoop) -> None:
            with asyncio.Runner(loop_factory=lambda: loop):
                loop.run_forever()

        with self._loop_lock:
            if self._loop is None:
                if not self._connection.is_open:
                    from whimbrel._errors import ClosedClientError

                    raise ClosedClientError("the client is closed")
                self._loop = self._own_loop = asyncio.new_event_loop()
                threading.Thread(target=serve, args=(self._loop,), name="whimbrel-loop", daemon=True).start()
            return self._loop

    def _stop_own_loop(self) -> None:
        with self._loop_lock:
            if (loop := self._own_loop) is not None:
                self._loop = self._own_loop = None
                loop.call_soon_threadsafe(loop.stop)

    def _report_events(self) -> None:
        """Shows output and the scheduler's warnings. It is done as waits end, so on the user's thread."""
        if self._echo is not None:
            self._echo.catch_up()
        connection = self.__dict__.get("_connection")
        if connection is not None and (events := connection.take_events()):
            self._warn_of(events)

    def _warn_of(self, events: list[tuple[str, dict[str, str] | None]]) -> None:
        import warnings

        from whimbrel._executor.versions import describe_mismatch

        workers = {name: versions for name, versions in events if versions}
        # Workers like those that were judged before are nothing new.
        fresh = {
            name: found
            for name, found in workers.items()
            if frozenset(found.items()) not in self._versions_seen
        }
        self._versions_seen.update(frozenset(found.items()) for found in fresh.values())
        if fresh and (mismatch := describe_mismatch(fresh)):
            from whimbrel._errors import VersionMismatchWarning

            warnings.warn(mismatch, VersionMismatchWarning, stacklevel=_users_stack_level())
        for text, versions in events:
            if versions is None:
                warnings.warn(text, stacklevel=_users_stack_level())


def _users_stack_level() -> int:
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("whimbrel."):
        level, frame = level + 1, frame.f_back
    return level

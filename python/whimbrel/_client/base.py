"""What every part of the client stands on: its connection, and the choice to block or to await."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from whimbrel import _core
from whimbrel._options import Duration
from whimbrel._steps import Steps, run_async, run_blocking

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from whimbrel._loops import Loop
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
    _echo: Echo | None = None
    # Where the client's methods are awaited: the user's loop, or one that `sync` started.
    _loop: AbstractEventLoop | None = None
    _loop_view: Loop | None = None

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

    @property
    def loop(self) -> Loop:
        """The event loop on which the client is asynchronous. A blocking client starts one for this."""
        from whimbrel._loops import Loop

        loop = self._event_loop()
        if self._loop_view is None or self._loop_view.asyncio_loop is not loop:
            self._loop_view = Loop(loop)
        return self._loop_view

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
        from whimbrel import _loops

        if self.asynchronous if asynchronous is None else asynchronous:
            return _loops.timed(func, args, kwargs, callback_timeout)
        return _loops.sync(
            self._event_loop(), lambda: func(*args, **kwargs), callback_timeout=callback_timeout
        )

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
        from whimbrel._loops import start_loop

        with self._loop_lock:
            if self._loop is None:
                if not self._connection.is_open:
                    from whimbrel._errors import ClosedClientError

                    raise ClosedClientError("the client is closed")
                self._loop = self._own_loop = start_loop()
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

"""Waiting for many futures: ``wait``, ``as_completed``, and not waiting with ``fire_and_forget``."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

from whimbrel import _core
from whimbrel._current import find_client
from whimbrel._future import Future, futures_of
from whimbrel._options import Duration, seconds
from whimbrel._steps import Steps, run_async, run_blocking


class DoneAndNotDoneFutures(NamedTuple):
    done: set[Future[Any]]
    not_done: set[Future[Any]]


def wait(fs: Any, timeout: Duration | None = None, return_when: str = "ALL_COMPLETED") -> Any:
    """Waits until all of ``fs`` have ended, or with "FIRST_COMPLETED", until one has.

    ``fs`` is a future, a Dask collection, or containers of those. It returns the sets ``done`` and
    ``not_done``. A failed task counts as done; a cancelled one raises ``FuturesCancelledError``.
    """
    if isinstance(timeout, Future):
        raise TypeError("the second argument of wait is a timeout\nhint: write wait([x, y]), not wait(x, y)")
    if return_when not in ("ALL_COMPLETED", "FIRST_COMPLETED"):
        raise NotImplementedError(f"return_when={return_when!r}: use 'ALL_COMPLETED' or 'FIRST_COMPLETED'")
    futures = futures_of(list(fs) if isinstance(fs, Iterator) else fs)
    steps = _wait(futures, return_when == "FIRST_COMPLETED")
    client = futures[0].client if futures else find_client()
    return run_blocking(steps) if client is None else client._run(steps, timeout=seconds(timeout))


def _wait(futures: list[Future[Any]], first: bool) -> Steps[DoneAndNotDoneFutures]:
    yield _core.ended(futures, first)
    sets = DoneAndNotDoneFutures(set(), set())
    errors: list[Any] = []
    for future in futures:
        status = future.status
        (sets.not_done if status == "pending" else sets.done).add(future)
        if status == "cancelled":
            errors.append(future._exception())
    if errors := [error for error in errors if hasattr(error, "reason")]:
        from whimbrel._errors import FuturesCancelledError

        raise FuturesCancelledError(errors)
    return sets


def fire_and_forget(obj: Any) -> None:
    """Lets the tasks of the futures in ``obj`` run to their end, even with no future or client left."""
    by_client: dict[Any, list[Future[Any]]] = {}
    for future in futures_of(obj):
        by_client.setdefault(future.client, []).append(future)
    for client, futures in by_client.items():
        client._leaves_tasks = True
        client._connection.keep(futures)


class as_completed:
    """Yields futures in the order in which they end, with ``for`` or ``async for``.

    More can be added meanwhile. With ``with_results`` it yields ``(future, result)``, and a failed
    task raises its error. With ``raise_errors=False`` its result is ``(type, error, traceback)``
    instead. The result of a cancelled task is its ``CancelledError``. ``timeout`` is for the whole
    iteration. ``loop`` may only be the loop on which the iteration runs.
    """

    def __init__(
        self,
        futures: Iterable[Future[Any]] | None = None,
        loop: Any = None,
        with_results: bool = False,
        raise_errors: bool = True,
        *,
        timeout: Duration | None = None,
    ) -> None:
        self.loop = loop
        self.with_results = with_results
        self.raise_errors = raise_errors
        limit = seconds(timeout)
        self._deadline = None if limit is None else time.monotonic() + limit
        self._watcher: _core.Watcher[Future[Any]] = _core.Watcher()
        self._ready: deque[Future[Any]] = deque()
        # Makes the move from the watcher to `_ready` one step, for those who count.
        self._lock = threading.Lock()
        if futures is not None:
            self.update(futures)

    def update(self, futures: Iterable[Future[Any]]) -> None:
        """Adds futures. One that is added twice is yielded twice."""
        for future in futures:
            self.add(future)

    def add(self, future: Future[Any]) -> None:
        """Adds a future."""
        if not isinstance(future, Future):
            raise TypeError(f"as_completed takes futures, not {future!r}")
        self._watcher.add(future, future)

    def count(self) -> int:
        """How many futures are yet to be yielded."""
        with self._lock:
            return len(self._watcher) + len(self._ready)

    def is_empty(self) -> bool:
        """Whether every future has been yielded."""
        return not self.count()

    def has_ready(self) -> bool:
        """Whether a future has ended, and is yet to be yielded."""
        with self._lock:
            self._ready.extend(self._watcher.take())
            return bool(self._ready)

    def clear(self) -> None:
        """Forgets every future."""
        with self._lock:
            self._watcher.clear()
            self._ready.clear()

    def next_batch(self, block: bool = True) -> list[Any]:
        """All that have ended. With ``block``, it waits for at least one."""
        batch = [next(self)] if block else []
        self.has_ready()
        for _ in range(len(self._ready)):
            # What has failed is left to raise in the next call, so that the results before it are not lost.
            if batch and self.with_results and self.raise_errors and self._next_has_failed():
                break
            if (future := self._pop()) is not None:
                batch.append(run_blocking(self._with_result(future)) if self.with_results else future)
        return batch

    def batches(self) -> Iterator[list[Any]]:
        """Yields lists of all that have ended since the last list."""
        while True:
            try:
                batch = self.next_batch()
            except StopIteration:
                return
            yield batch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self.loop is not None:
            self._check_loop()
        future = self._pop() or run_blocking(self._next_ended(), self._time_left())
        if future is None:
            raise StopIteration
        return run_blocking(self._with_result(future)) if self.with_results else future

    next = __next__

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self.loop is not None:
            self._check_loop()
        future = self._pop() or await run_async(self._next_ended(), self._time_left())
        if future is None:
            raise StopAsyncIteration
        return await run_async(self._with_result(future)) if self.with_results else future

    def __repr__(self) -> str:
        self.has_ready()
        return f"<as_completed: waiting={len(self._watcher)} done={len(self._ready)}>"

    def _check_loop(self) -> None:
        import asyncio

        if getattr(self.loop, "asyncio_loop", self.loop) is not asyncio._get_running_loop():
            raise ValueError("as_completed(loop=...) is not the running loop\nhint: leave loop out")

    def _time_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def _pop(self) -> Future[Any] | None:
        with self._lock:
            if not self._ready:
                self._ready.extend(self._watcher.take())
            return self._ready.popleft() if self._ready else None

    def _next_has_failed(self) -> bool:
        with self._lock:
            return bool(self._ready) and self._ready[0].status == "error"

    def _next_ended(self) -> Steps[Future[Any] | None]:
        while (future := self._pop()) is None and not self.is_empty():
            try:
                yield self._watcher.changed()
            except TimeoutError:
                raise TimeoutError(f"as_completed timed out with {self.count()} futures left") from None
        if future is None or self._ready:
            # Another thread may be waiting for what this one took from the watcher.
            self._watcher.nudge()
        if future is not None:
            future.client._report_events()
        return future

    def _with_result(self, future: Future[Any]) -> Steps[tuple[Future[Any], Any]]:
        if future.status == "error" and not self.raise_errors and (failure := future._exception()):
            return future, (type(failure), failure, failure.__traceback__)
        if future.status == "cancelled":
            return future, future._exception()
        return future, future._wait_result(None) if future._is_at_hand() else (yield future._fetch())

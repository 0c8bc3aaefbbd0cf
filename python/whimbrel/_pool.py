"""A client as a ``concurrent.futures.Executor``."""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from whimbrel import _interruptible
from whimbrel._options import Duration, seconds
from whimbrel._steps import just, run_blocking

if TYPE_CHECKING:
    from whimbrel._client import Client
    from whimbrel._future import Future

T = TypeVar("T")

_OPTIONS = frozenset({"pure", "workers", "resources", "allow_other_workers", "retries"})


class ClientExecutor(concurrent.futures.Executor):
    """What ``Client.get_executor`` returns. Cancelling one of its futures cancels the task."""

    def __init__(self, client: Client, **kwargs: Any) -> None:
        if unknown := kwargs.keys() - _OPTIONS:
            raise TypeError(f"unsupported arguments to ClientExecutor: {sorted(unknown)}")
        self._client = client
        self._options = kwargs
        self._is_shut_down = False
        self._lock = threading.Lock()
        self._unfinished: set[concurrent.futures.Future[Any]] = set()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        self._check_open()
        return self._mirror(self._client.submit(fn, *args, **self._options | kwargs))

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: Duration | None = None,
        chunksize: int = 1,
    ) -> Iterator[T]:
        """As in the standard library. Rows travel in batches, whatever ``chunksize`` says."""
        self._check_open()
        limit = seconds(timeout)
        deadline = None if limit is None else time.monotonic() + limit
        mirrors = [self._mirror(future) for future in self._client.map(fn, *iterables, **self._options)]
        mirrors.reverse()

        def results() -> Iterator[T]:
            try:
                while mirrors:
                    yield mirrors[-1].result(None if deadline is None else deadline - time.monotonic())
                    mirrors.pop()
            finally:
                for mirror in mirrors:
                    mirror.cancel()

        return results()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Waits for what was submitted. As in Dask, without ``wait`` it cancels that instead."""
        self._is_shut_down = True
        with self._lock:
            unfinished = list(self._unfinished)
        if cancel_futures or not wait:
            for mirror in unfinished:
                mirror.cancel()
        else:
            for mirror in unfinished:
                _interruptible.wait(mirror)

    def _check_open(self) -> None:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _mirror(self, future: Future[T]) -> concurrent.futures.Future[T]:
        mirror: concurrent.futures.Future[T] = _interruptible.InterruptibleFuture()
        # A finished mirror keeps its callbacks, and must not keep the result on the cluster.
        pending = [future]

        def on_mirror_done(_: object) -> None:
            with self._lock:
                self._unfinished.discard(mirror)
            task = pending.pop()
            if mirror.cancelled():
                # Only this wakes those who wait for several futures.
                mirror.set_running_or_notify_cancel()
                self._client._connection.cancel([task], False)

        def on_done(task: Future[T]) -> None:
            if task.cancelled():
                mirror.cancel()
                return
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                try:
                    value = run_blocking(just(task._fetch()))
                except BaseException as error:
                    mirror.set_exception(error)
                else:
                    mirror.set_result(value)

        with self._lock:
            self._unfinished.add(mirror)
        mirror.add_done_callback(on_mirror_done)
        future.add_done_callback(on_done)
        return mirror

"""Waits for a ``concurrent.futures.Future`` that Ctrl-C, or the cancel of the waiting task, can end.

A thread that sleeps on a lock takes no task's interrupt, and misses a signal that came just before it
slept or went to another thread. So these wait in slices.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import math
import time
from typing import Any, TypeVar

T = TypeVar("T")

_SLICE_S = 0.05


def wait(future: concurrent.futures.Future[Any], timeout: float | None = None) -> bool:
    """Whether the future ended within ``timeout``."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while not future.done():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        with contextlib.suppress(TimeoutError, concurrent.futures.CancelledError):
            concurrent.futures.Future.exception(future, min(left, _SLICE_S))
    return True


def result(future: concurrent.futures.Future[T], timeout: float | None = None) -> T:
    wait(future, timeout)
    return concurrent.futures.Future.result(future, 0)


class InterruptibleFuture(concurrent.futures.Future[T]):
    """For a future that users wait for themselves."""

    def result(self, timeout: float | None = None) -> T:
        return result(self, timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        wait(self, timeout)
        return super().exception(0)

"""The exceptions that stand for a task's failure when the task raised none of its own."""

from __future__ import annotations

import errno
from builtins import TimeoutError as TimeoutError
from collections import Counter
from concurrent.futures import CancelledError as CancelledError
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from whimbrel._future import Future, Key


class ClosedClientError(Exception):
    """The client was closed, or has lost its scheduler for good."""


class FutureCancelledError(CancelledError):
    """The future was cancelled, by a client or by the loss of something that it needs."""

    def __init__(self, key: Key, reason: str | None, msg: str | None = None) -> None:
        super().__init__(key, reason, msg)
        self.key = key
        self.reason = reason or "unknown"
        self.msg = msg

    def __str__(self) -> str:
        text = f"{self.key} was cancelled"
        reason = "" if self.reason == "cancelled" else f" ({self.reason})"
        return text + reason + (f": {self.msg}" if self.msg and self.msg != text else "")


class FuturesCancelledError(CancelledError):
    """Some of the futures given to ``wait`` were cancelled. ``errors`` holds the error of each."""

    def __init__(self, errors: list[FutureCancelledError]) -> None:
        super().__init__(errors)
        self.errors = errors

    def __str__(self) -> str:
        counts = Counter(error.reason for error in self.errors)
        examples = {error.reason: error for error in reversed(self.errors)}
        lines = (f"{count} like this: {examples[reason]}" for reason, count in counts.most_common())
        return "\n".join([f"{len(self.errors)} of the futures were cancelled", *lines])


class KilledWorker(Exception):
    """The task ended its process more often than ``allowed_failures``. ``task`` is its key.

    ``last_worker`` is None in one that a cluster raises: a worker outlives the executor that crashed.
    """

    _message = "it crashed its process too often"

    def __init__(
        self, task: Key | None, last_worker: Any = None, allowed_failures: int | None = None
    ) -> None:
        super().__init__(task, last_worker, allowed_failures)
        self.task, self.last_worker, self.allowed_failures = task, last_worker, allowed_failures

    @classmethod
    def _of(cls, task: Key | None, message: str) -> Self:
        _, found, allowed = message.removesuffix(")").rpartition("allowed-failures is ")
        error = cls(task, None, int(allowed) if found and allowed.isdigit() else None)
        error._message = message
        return error

    def __str__(self) -> str:
        return _about(self.task, self._message)


class MemoryLimitError(KilledWorker, MemoryError):
    """The task outgrew its worker's ``memory_limit``, and was stopped."""


class TimeLimitError(TimeoutError):
    """The task ran for longer than its ``time_limit``, and was stopped."""


class CollectiveError(RuntimeError):
    """The ranks of a gang made different calls, or one of them has ended or cannot be reached."""


class PeerError(CollectiveError):
    """Another rank has ended. If it failed, the gang reports that in place of this."""

    _whimbrel_echo = True


class WorkerStartTimeoutError(TimeoutError):
    """Too few workers joined in time."""

    def __init__(self, available_workers: int, expected_workers: int, timeout: float) -> None:
        super().__init__(f"{available_workers} of {expected_workers} workers had joined after {timeout:g} s")
        self.available_workers = available_workers
        self.expected_workers = expected_workers
        self.timeout = timeout

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.available_workers, self.expected_workers, self.timeout)


class VersionMismatchWarning(Warning):
    """Python or a package has another version on some workers than on the client."""


_CANCEL_REASONS = {
    "Cancelled": "cancelled",
    "DataLost": "data-lost",
    "Disconnected": "scheduler-connection-lost",
}
_PLAIN_ERRORS = {"TimeLimit": TimeLimitError, "UnknownFunction": LookupError, "UnknownKey": LookupError}


def from_failure(
    kind: str, message: str, traceback: str, origin: Key | None, future: Future[Any] | None
) -> Exception:
    """``origin`` is the task that failed first, which may be an input of ``future``."""
    key = origin if future is None else future.key
    culprit = key if origin is None else origin
    error: Exception
    if kind in _CANCEL_REASONS:
        reason, msg = getattr(future, "_cancel_note", (None, None))
        detail = message if culprit == key else _about(culprit, message)
        error = FutureCancelledError(
            "a call" if key is None else key, reason or _CANCEL_REASONS[kind], msg or detail
        )
    elif kind == "Crashed":
        error = KilledWorker._of(culprit, message)
    elif kind == "Memory":
        error = MemoryLimitError._of(culprit, message)
    elif kind == "DiskFull":
        error = OSError(errno.ENOSPC, _about(culprit, message))
    else:
        error = _PLAIN_ERRORS.get(kind, RuntimeError)(_about(culprit, message))
    if traceback:
        error.add_note(traceback)
    return error


def _about(key: Key | None, message: str) -> str:
    return message if key is None or str(key) in message else f"task {key}: {message}"

"""The client that a worker's tasks share, and the giving up of a slot while a task waits on it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

from whimbrel._client import Client
from whimbrel._executor.worker import get_worker
from whimbrel._slots import without_slot

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from whimbrel._executor.host import Host
    from whimbrel._options import Duration


class ExecutorClient(Client):
    """As in Dask, it blocks in threads, and is asynchronous on the executor's event loop."""

    _hears_everyone = False

    def __init__(self, host: Host, address: str, timeout: Duration | None) -> None:
        self._host = host
        # A client among the user's own threads must not become the user's default.
        super().__init__(address, timeout=timeout, set_as_default=host.owns_process)

    @property
    def _loop(self) -> AbstractEventLoop | None:  # type: ignore[override]
        loop = self._host.started_loop
        # Connecting blocks, on the loop too.
        return loop.asyncio_loop if loop is not None and "_connection" in self.__dict__ else None

    def _event_loop(self) -> AbstractEventLoop:
        return self._host.loop.asyncio_loop


@contextlib.contextmanager
def worker_client(timeout: Duration | None = None, separate_thread: bool = True) -> Iterator[Client]:
    """Gives a task a client of its own cluster, for submitting tasks and waiting for them.

    With ``separate_thread``, the task leaves its slot to others until the block ends. ``timeout`` is
    how long to try to connect.

    >>> def total(numbers):
    ...     with worker_client() as inner:
    ...         return sum(inner.gather(inner.map(abs, numbers)))
    """
    client = get_worker()._executor.client(timeout)
    with without_slot() if separate_thread else contextlib.nullcontext():
        yield client


def local_client(
    timeout: Duration | None = None, separate_thread: bool = True
) -> contextlib.AbstractContextManager[Client]:
    """The older name of ``worker_client``."""
    warnings.warn("local_client is now worker_client", stacklevel=2)
    return worker_client(timeout, separate_thread)

"""``Semaphore``, ``Lock`` and ``MultiLock``: leases that end with the process that holds them."""

from __future__ import annotations

import operator
import os
import warnings
from collections import deque
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any, Self

from whimbrel import _core, _current
from whimbrel._coordination.calls import Shared, ask, finish, fresh_name, spell
from whimbrel._options import Duration, seconds
from whimbrel._steps import Steps, run_async

if TYPE_CHECKING:
    from whimbrel._client import Client


class _Leased(Shared):
    def __init__(self) -> None:
        # By process, since a forked child has none of its parent's.
        self._by_process: dict[int, deque[_core.Call]] = {}

    @property
    def _leases(self) -> deque[_core.Call]:
        return self._by_process.setdefault(os.getpid(), deque())

    def _request(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def _oldest_lease(self) -> _core.Call:
        raise NotImplementedError

    def _acquire(self, timeout: float | None = None, request: tuple[Any, ...] = ()) -> Steps[bool]:
        leases = self._leases
        call = self.client._coordinator.call(*(request or self._request()))
        try:
            if won := bool((yield from finish(call, timeout))):
                leases.append(call)
            return won
        except BaseException:
            # Ctrl-C may have come just after the lease was accepted.
            call.release().abandon()
            if call in leases:
                leases.remove(call)
            raise

    def _release(self) -> Steps[bool]:
        """Sends the release before it is first stepped."""
        call = self._oldest_lease().release()

        def steps() -> Steps[bool]:
            if not (held := (yield from finish(call))):
                message = f"{self!r} was no longer held, so others may have acquired it meanwhile"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            return bool(held)

        return steps()

    def release(self) -> Any:
        """Gives up the oldest lease. If it had ended already, this warns and returns False."""
        steps = self._release()
        return self.client._run(steps)

    def __enter__(self) -> Self:
        self.client._run(self._acquire(), asynchronous=False)
        return self

    def __exit__(self, *_: object) -> None:
        steps = self._release()
        self.client._run(steps, asynchronous=False)

    async def __aenter__(self) -> Self:
        await run_async(self._acquire())
        return self

    async def __aexit__(self, *_: object) -> None:
        await run_async(self._release())


def _named_client(scheduler_rpc: Any, loop: Any) -> Client | None:
    """Dask's way to choose a client is by its ``scheduler``, its ``loop``, or both."""
    if scheduler_rpc is None and loop is None:
        return None
    from whimbrel._loops import unwrap

    for client in [_current.find_client(), *_current.open_clients[::-1]]:
        if (
            client is not None
            and (scheduler_rpc is None or getattr(scheduler_rpc, "_client", None) is client)
            and (loop is None or unwrap(loop) is client._loop)
        ):
            return client
    raise ValueError("scheduler_rpc and loop must be client.scheduler and client.loop of one open client")


def _patience(blocking: bool, timeout: Duration | None) -> float | None:
    if not blocking and timeout is not None:
        raise ValueError("can't specify a timeout for a non-blocking call")
    return seconds(timeout) if blocking else 0.0


class Semaphore(_Leased):
    """Lets at most ``max_leases`` holders in at once, across all clients and tasks that use ``name``.

    Waiters are served in order. A lease ends when it is released, or with its holder's process.

    >>> with Client(n_workers=1) as client:
    ...     database = Semaphore(max_leases=2, name="database")
    ...     with database:
    ...         database.get_value()
    1
    """

    def __init__(
        self, max_leases: int = 1, name: Any = None, scheduler_rpc: Any = None, loop: Any = None
    ) -> None:
        super().__init__()
        self._given = _named_client(scheduler_rpc, loop)
        if operator.index(max_leases) < 0:
            raise ValueError(f"max_leases={max_leases!r} is negative")
        self.max_leases = max_leases
        self.name = name or fresh_name("semaphore")
        self._spelled = spell(self.name)
        self._closed = False

    def acquire(self, timeout: Duration | None = None) -> Any:
        """Waits for a lease. Returns True, or False if there was none within ``timeout``."""
        return self.client._run(self._acquire(seconds(timeout)))

    def get_value(self) -> Any:
        """How many leases are held, by anyone."""
        return self.client._run(ask(self.client, "leases", self._spelled))

    def register(self) -> Any:
        """Fixes ``max_leases`` for this name, as the first ``acquire`` does. Another number raises."""
        return self.client._run(self._register())

    def close(self) -> Any:
        """Ends every lease and wait, and frees the name."""

        def steps() -> Steps[None]:
            self._closed = True
            if count := (yield from ask(self.client, "dissolve", self._spelled)):
                warnings.warn(
                    f"{self!r} was closed with {count} unreleased leases", RuntimeWarning, stacklevel=2
                )

        return self.client._run(steps())

    def _register(self) -> Steps[None]:
        yield from ask(self.client, "limit", self._spelled, self.max_leases)

    def _request(self) -> tuple[Any, ...]:
        if self._closed:
            raise RuntimeError(f"{self!r} is closed")
        return "acquire", self._spelled, self.max_leases

    def _oldest_lease(self) -> _core.Call:
        try:
            return self._leases.popleft()
        except IndexError:
            raise RuntimeError("Released too often") from None

    def __await__(self) -> Generator[Any, None, Self]:
        yield from run_async(self._register()).__await__()
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.max_leases, self.name)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.name!r}>"


class Lock(Semaphore):
    """A lock for all clients and tasks that use ``name``. It ends with its holder's process.

    >>> with Client(n_workers=1) as client, Lock("report"):
    ...     Lock("report").acquire(blocking=False)
    False
    """

    def __init__(self, name: Any = None, scheduler_rpc: Any = None, loop: Any = None) -> None:
        super().__init__(1, name or fresh_name("lock"), scheduler_rpc, loop)

    def acquire(self, blocking: bool = True, timeout: Duration | None = None) -> Any:  # type: ignore[override]
        """Waits for the lock. Returns True, or False if it was not free within ``timeout``."""
        return super().acquire(_patience(blocking, timeout))

    def locked(self) -> Any:
        """Whether anyone holds it."""
        return self.client._run(ask(self.client, "leases", self._spelled, use=bool))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name,)


class MultiLock(_Leased):
    """Takes several named locks at once, or none, so that two takers cannot deadlock.

    Its names are apart from those of ``Lock``.
    """

    def __init__(self, names: Iterable[Any] | None = None, client: Client | None = None) -> None:
        super().__init__()
        self._given = client
        self.names = list(names or [])
        self._spelled = list(dict.fromkeys(map(spell, self.names)))

    def acquire(
        self, blocking: bool = True, timeout: Duration | None = None, num_locks: int | None = None
    ) -> Any:
        """Waits for all the locks, or for any ``num_locks`` of them. Returns False after ``timeout``."""
        if num_locks and not 0 < num_locks <= len(self._spelled):
            raise ValueError(f"num_locks={num_locks} cannot be had from {len(self._spelled)} names")
        return self.client._run(self._acquire(_patience(blocking, timeout), self._request(num_locks)))

    def locked(self) -> bool:
        """Whether this object holds the locks."""
        return bool(self._leases)

    def _request(self, count: int | None = None) -> tuple[Any, ...]:
        return "acquire_parts", self._spelled, count or len(self._spelled)

    def _oldest_lease(self) -> _core.Call:
        try:
            return self._leases.popleft()
        except IndexError:
            raise ValueError("Lock is not yet acquired") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.names,)

    def __repr__(self) -> str:
        return f"<MultiLock: {self.names!r}>"

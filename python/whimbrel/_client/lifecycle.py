"""Starting and closing a client, with the local cluster that it may own."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, Self, cast

from whimbrel import _core, _current
from whimbrel._client.base import Base
from whimbrel._compat.settings import CONNECT_TIMEOUT, SCHEDULER_ADDRESS, Settings
from whimbrel._options import Duration, NoDefault, is_default, no_default, require_pickle, seconds
from whimbrel._security import as_security, credentials, with_scheme
from whimbrel._steps import Done, Steps, run_blocking

if TYPE_CHECKING:
    from asyncio import Task

    from whimbrel._client import Client

DEFAULT_TIMEOUT_S = 30.0
# Closing waits this long, by default, for a scheduler to take what it has not yet been sent.
_CLOSE_TIMEOUT_S = 10.0
_FOR_EVER_S = 1e9
_CONNECTION_LIMIT = 512


class Lifecycle(Base):
    def __init__(
        self,
        address: Any = None,
        loop: Any = None,
        timeout: Duration | NoDefault | None = no_default,
        set_as_default: bool = True,
        scheduler_file: str | os.PathLike[str] | None = None,
        security: Any = None,
        asynchronous: bool = False,
        name: str | None = None,
        heartbeat_interval: Duration | None = None,
        serializers: Any = None,
        deserializers: Any = None,
        extensions: Any = None,
        direct_to_workers: bool | None = None,
        connection_limit: int = _CONNECTION_LIMIT,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        _refuse(
            heartbeat_interval=(heartbeat_interval, "the scheduler sends a heartbeat each second"),
            connection_limit=(connection_limit != _CONNECTION_LIMIT, "links to workers are pooled"),
            loop=(loop is not None and not _is_running(loop), "an asynchronous client uses the running loop"),
        )
        require_pickle("Client", serializers=serializers, deserializers=deserializers)
        settings = Settings()
        settings.refuse_unsupported("client")
        if address is None and scheduler_file is None and not kwargs:
            address = os.environ.get("WHIMBREL_SCHEDULER") or settings.get(SCHEDULER_ADDRESS) or None
        if address is not None and scheduler_file is not None:
            raise ValueError("give Client an address or a scheduler_file, not both")
        if kwargs and (address is not None or scheduler_file is not None):
            raise ValueError(
                f"Unexpected keyword arguments: {sorted(kwargs)}\n"
                "hint: they are for the LocalCluster that a Client starts when it is given no address"
            )
        is_cluster = hasattr(type(address), "scheduler_address") or hasattr(address, "scheduler_address")
        if not (address is None or isinstance(address, str) or is_cluster):
            raise TypeError(f"Client takes a scheduler's address or a cluster, not {address!r}")

        self.cluster: Any = address if is_cluster else None
        self._has_own_security = security is not None
        self.security = as_security(getattr(self.cluster, "security", None) if security is None else security)
        self.scheduler_file = scheduler_file
        # Values come straight from workers that can be reached, and otherwise through the scheduler.
        self.direct_to_workers = direct_to_workers
        self._address: str | None = None if is_cluster else address and with_scheme(address, self.security)
        self._cluster_options = kwargs if address is None and scheduler_file is None else None
        self._name = name
        self._timeout = seconds(settings.get(CONNECT_TIMEOUT), CONNECT_TIMEOUT) or DEFAULT_TIMEOUT_S
        if timeout is not None:
            self._timeout = self._patience(timeout) or _FOR_EVER_S
        self._set_as_default = set_as_default
        self._asynchronous = asynchronous
        self._closed = False
        self._starting: Task[Self] | None = None
        self.extensions = {name: make(self) for name, make in (extensions or {}).items()}
        if not asynchronous:
            self.start()

    @property
    def status(self) -> str:
        """ "newly-created", "running" or "closed"."""
        if "_connection" not in self.__dict__ and not self._closed:
            return "newly-created"
        return "running" if not self._closed and self._connection.is_open else "closed"

    @property
    def id(self) -> str:
        """The client's name, which no other client has."""
        return "-".join(filter(None, [type(self).__name__, self._name, self._connection.id]))

    def start(self) -> Any:
        """Connects. The constructor does that, unless the client is asynchronous."""
        if self._asynchronous:
            return self
        if self.status == "newly-created":
            self._run(self._start())
        return None

    def close(self, timeout: Duration | NoDefault | None = no_default) -> Any:
        """Lets go of all futures, and closes the local cluster if the client started it."""
        limit = _CLOSE_TIMEOUT_S if is_default(timeout) else seconds(timeout)
        if self._closed:
            return Done() if self.asynchronous else None
        if self.asynchronous:
            return self._close_async(limit)
        try:
            with contextlib.suppress(TimeoutError):
                run_blocking(self._disconnect(), limit)
        finally:
            self._stop_own_loop()
            self._close_own_cluster()
        return None

    def shutdown(self) -> Any:
        """Ends the scheduler and all workers, and closes the client."""

        def steps(asynchronous: bool) -> Steps[None]:
            if self.status == "running":
                yield self._connection.shutdown()
            closing = self.close()
            if asynchronous:
                yield closing
            if self.cluster is not None and _is_awaitable(closing := self.cluster.close()) and asynchronous:
                yield closing

        return self._run(steps(self.asynchronous))

    def write_scheduler_file(self, scheduler_file: str | os.PathLike[str]) -> None:
        """Writes a file, for its owner alone, by which clients and workers can find the scheduler."""
        if self.scheduler_file:
            raise ValueError("Scheduler file already set")
        self._connection.write_scheduler_file(scheduler_file, str(self._address))
        self.scheduler_file = scheduler_file

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        """Makes this the client that is meant, in this thread or task, where none is named."""
        token = _current.current.set(cast("Client", self))
        try:
            yield
        finally:
            _current.current.reset(token)

    @classmethod
    def current(cls, allow_global: bool = True) -> Client:
        """The client of the enclosing ``as_current``, or with ``allow_global``, the default client."""
        if client := _current.current.get():
            return client
        if allow_global:
            return _current.default_client()
        raise ValueError("no client is current\nhint: call this inside `with client.as_current():`")

    def __enter__(self) -> Self:
        if self._asynchronous:
            raise TypeError('an asynchronous client is entered with "async with"')
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        import asyncio

        if self._starting is None and self.status == "newly-created":
            self._loop = asyncio.get_running_loop()
            self._starting = self._loop.create_task(self._run_async(self._start(), None))
        if self._starting is not None:
            yield from self._starting.__await__()
        return self

    async def __aenter__(self) -> Self:
        return await self

    async def __aexit__(self, *_: object) -> None:
        if (closing := self.close()) is not None:
            await closing

    def __reduce__(self) -> Any:
        raise TypeError("a Client cannot be pickled\nhint: inside a task, call whimbrel.get_client()")

    def _patience(self, timeout: Duration | NoDefault | None) -> float | None:
        return self._timeout if is_default(timeout) else seconds(timeout)

    def _start(self) -> Steps[Self]:
        if self._cluster_options is not None:
            from whimbrel._cluster.local import LocalCluster

            self.cluster = LocalCluster(
                asynchronous=self._asynchronous, security=self.security, **self._cluster_options
            )
        try:
            yield from self._connect()
        except BaseException:
            self._closed = True
            if (closing := self._close_own_cluster()) is not None and self._asynchronous:
                yield closing
            raise
        _current.open_clients.append(cast("Client", self))
        self._started()
        return self

    def _connect(self) -> Steps[None]:
        if self.cluster is not None:
            if self._asynchronous and _is_awaitable(self.cluster):
                yield self.cluster
            self._address = self.cluster.scheduler_address
        shown = self._credentials()
        if self.scheduler_file is not None:
            opening = _core.Connection.open_file(self, os.fspath(self.scheduler_file), self._timeout, shown)
        else:
            address = getattr(self.cluster, "_local_address", None) or self._address
            opening = _core.Connection.open(self, str(address), self._timeout, shown)
        self._connection = yield opening
        if self.cluster is None:
            self._address = self._connection.address
            # What the workers have installed comes before this answer, and is warned of at once.
            yield self._connection.flush()

    def _credentials(self) -> _core.Credentials | None:
        # Inside a task the worker's certificates serve, and the client's may be on another machine.
        is_inside = not self._has_own_security and _core.Connection.works_for(str(self._address))
        return None if is_inside else credentials(self.security, "client")

    def _disconnect(self) -> Steps[None]:
        was_open, self._closed = self in _current.open_clients, True
        if was_open:
            _current.open_clients.remove(cast("Client", self))
            try:
                self._closing()
            finally:
                closing = self._connection.close()
            yield closing

    async def _close_async(self, timeout: float | None) -> None:
        if self._starting is not None and not self._starting.done():
            with contextlib.suppress(Exception):
                await self._starting
        try:
            with contextlib.suppress(TimeoutError):
                await self._run_async(self._disconnect(), timeout)
        finally:
            if (closing := self._close_own_cluster()) is not None:
                await closing

    def _close_own_cluster(self) -> Any:
        """Returns something to await if the cluster is asynchronous."""
        if self._cluster_options is None or self.cluster is None:
            return None
        closing = self.cluster.close()
        return closing if _is_awaitable(closing) else None


def _is_awaitable(value: object) -> bool:
    return hasattr(value, "__await__")


def _is_running(loop: Any) -> bool:
    import asyncio

    from whimbrel._loops import unwrap

    return unwrap(loop) is asyncio._get_running_loop()


def _refuse(**arguments: tuple[object, str]) -> None:
    for name, (given, reason) in arguments.items():
        if given:
            raise NotImplementedError(f"Client({name}=...) is not supported: {reason}")

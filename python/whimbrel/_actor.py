"""Handles to actors, and the sending of their calls. ``_executor.actors`` is the other end."""

from __future__ import annotations

import abc
import concurrent.futures
import contextlib
import functools
import inspect
import itertools
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Generator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from whimbrel import _core, _current, _interruptible
from whimbrel._executor import actors
from whimbrel._executor.calls import encode_call
from whimbrel._future import Future
from whimbrel._options import Duration, seconds

if TYPE_CHECKING:
    from whimbrel._client import Client

T = TypeVar("T")

# It ends with a function that gives the call's value or raises its error.
_Pending: TypeAlias = "concurrent.futures.Future[Callable[[], Any]]"

# One request waits for outcomes, and a second brings new calls.
_MOST_REQUESTS = 2
_BATCH_CALLS = 1024

# By client and worker, so that calls through different handles keep their order too.
_channels: weakref.WeakValueDictionary[tuple[str, str], _Channel] = weakref.WeakValueDictionary()
_channels_lock = threading.Lock()


class BaseActorFuture(abc.ABC, Awaitable[T]):
    """The outcome of a call to an actor's method. It can be awaited."""

    @abc.abstractmethod
    def result(self, timeout: Duration | None = None) -> T:
        """Waits for the method, and returns its value or raises its error."""

    @abc.abstractmethod
    def done(self) -> bool:
        """Whether the method has ended."""

    def __repr__(self) -> str:
        return "<ActorFuture>"


class ActorFuture(BaseActorFuture[T]):
    """What calling an actor's method returns."""

    def __init__(self, pending: _Pending) -> None:
        self._pending = pending

    def done(self) -> bool:
        return self._pending.done()

    def result(self, timeout: Duration | None = None) -> T:
        limit = seconds(timeout)
        if not _interruptible.wait(self._pending, limit):
            raise TimeoutError(f"the actor's method had not ended after {limit:g} s")
        value: T = self._pending.result()()
        return value

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        yield from asyncio.wrap_future(self._pending).__await__()
        return self.result()


class Actor:
    """A handle to an object that lives in a worker's executor: the result of ``submit(actor=True)``.

    Calling a method returns an ``ActorFuture``. Reading an attribute waits for its value, or with an
    asynchronous client returns something to await. The actor lives while a handle or its future does.

    >>> items = client.submit(list, actor=True).result()
    >>> items.append(7).result()
    >>> items.pop().result()
    7
    """

    def __init__(self, cls: type, address: str, key: Any, worker: Any = None) -> None:
        """Another handle to the actor of that key, through the client of ``worker`` or the current one."""
        client = _current.get_client() if worker is None else worker.client
        found = Future(key, client)._wait_result(None)
        if not isinstance(found, Actor) or not issubclass(found._cls, cls) or found._address != address:
            raise ValueError(f"{key} is not an actor of the class {cls.__name__} at {address}")
        self._attach(*found._details)

    def _attach(
        self, cls: type, address: str, key: Any, identity: str, cluster: str, attributes: tuple[str, ...]
    ) -> None:
        self._details = cls, address, key, identity, cluster, attributes
        self.key = key
        self._cls, self._address, self._identity = cls, address, identity
        self._cluster, self._attributes = cluster, attributes
        self._future: Future[Any] | None = None
        self._channel: _Channel | None = None
        # The hold must be taken while whatever gave out the handle still keeps the actor.
        with contextlib.suppress(ValueError):
            self._connect()

    @property
    def client(self) -> Client:
        """The client that it calls through."""
        return self._connect().client

    def _connect(self) -> _Channel:
        if self._channel is None or not self._channel.client._connection.is_open:
            client = _client_of(self._cluster)
            self._future, self._channel = Future(self.key, client), _Channel.to(client, self._address)
        return self._channel

    def __getattr__(self, name: str) -> Any:
        # Libraries probe arguments for attributes, so what the actor lacks is refused without asking it.
        if name.startswith("__") or "_attributes" not in self.__dict__:
            raise AttributeError(name)
        member = getattr(self._cls, name, None) if name in self._attributes else getattr(self._cls, name)
        if (housing := actors.neighbour(self._identity)) is not None:
            return _directly(getattr(housing.instance, name))
        if not callable(member):
            value: ActorFuture[Any] = self._connect().send(self, name, None)
            return value if self.client.asynchronous else value.result()

        @functools.wraps(member)
        def call(*args: Any, **kwargs: Any) -> ActorFuture[Any]:
            return self._connect().send(self, name, _core.dumps((args, kwargs)))

        return call

    def __dir__(self) -> list[str]:
        theirs = (name for name in (*dir(self._cls), *self._attributes) if not name.startswith("_"))
        return sorted({*dir(type(self)), *theirs})

    def __reduce__(self) -> tuple[Any, ...]:
        # A task that is given the handle keeps the actor until it has run.
        _core.carry(Future(self.key))
        return handle, self._details

    def __dask_tokenize__(self) -> object:
        return "whimbrel.Actor", self._identity

    def __repr__(self) -> str:
        return f"<Actor: {self._cls.__name__}, key={self.key}>"


def handle(*details: Any) -> Actor:
    actor = Actor.__new__(Actor)
    actor._attach(*details)
    return actor


def _client_of(cluster: str) -> Client:
    first = _current.get_client() if _current._running_worker() else _current.find_client()
    for client in [first, *_current.open_clients[::-1]]:
        if client is not None and client._connection.is_open and client._connection.cluster_id == cluster:
            return client
    raise ValueError(
        "no client of the actor's cluster is open\nhint: start one with whimbrel.Client(address)"
    )


def _directly(member: Any) -> Any:
    """An actor's member, for another actor of the same executor."""
    if not callable(member) or inspect.iscoroutinefunction(member):
        return member

    def call(*args: Any, **kwargs: Any) -> ActorFuture[Any]:
        pending: _Pending = concurrent.futures.Future()
        value = member(*args, **kwargs)
        pending.set_result(lambda: value)
        return ActorFuture(pending)

    return call


def _open(outcome: bytes | tuple[str, str, bytes]) -> Any:
    if isinstance(outcome, bytes):
        return _core.loads(outcome)
    raise _core.load_exception(*outcome)


class _Channel:
    """The calls of one client to the actors of one worker."""

    def __init__(self, client: Client, address: str) -> None:
        self.client = client
        self._address = address
        self._contact: _core.Contact | None = None
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._stream = _Stream()

    @classmethod
    def to(cls, client: Client, address: str) -> _Channel:
        with _channels_lock:
            return _channels.setdefault((client._connection.id, address), cls(client, address))

    def send(self, actor: Actor, name: str, arguments: bytes | None) -> ActorFuture[Any]:
        pending: _Pending = concurrent.futures.Future()
        # A call cannot be taken back, so a cancelled `await` must leave it be.
        pending.set_running_or_notify_cancel()
        with self._lock:
            stream, number = self._stream, next(self._numbers)
            stream.unsent.append((number, actor._identity, name, arguments))
            stream.waiting[number] = pending, actor
            if stream.senders < _MOST_REQUESTS:
                threading.Thread(
                    target=_core.run_past_exit,
                    args=(functools.partial(self._serve, stream),),
                    name="whimbrel-actor-calls",
                    daemon=True,
                ).start()
                stream.senders += 1
        return ActorFuture(pending)

    def _serve(self, stream: _Stream) -> None:
        while batch := self._next_batch(stream):
            try:
                self._settle(stream, self._exchange(batch))
            except Exception as error:
                self._fail(stream, error)
                return

    def _settle(self, stream: _Stream, outcomes: list[actors.Outcome]) -> None:
        with self._lock:
            stream.requests -= 1
            ended = [(stream.waiting.pop(number, None), outcome) for number, outcome in outcomes]
        for waiting, outcome in ended:
            if waiting is not None:
                waiting[0].set_result(functools.cache(functools.partial(_open, outcome)))

    def _next_batch(self, stream: _Stream) -> tuple[str, int, bool, list[actors.Call]] | None:
        with self._lock:
            if not stream.unsent and (stream.senders > 1 or not stream.waiting):
                stream.senders -= 1
                return None
            calls, stream.unsent = stream.unsent[:_BATCH_CALLS], stream.unsent[_BATCH_CALLS:]
            stream.batches += 1
            stream.requests += 1
            return stream.name, stream.batches, stream.requests > 1, calls

    def _exchange(self, batch: tuple[object, ...]) -> list[actors.Outcome]:
        connection = self.client._connection
        if self._contact is None:
            found = (
                info["contact"] for info in connection.workers(0).wait() if info["address"] == self._address
            )
            if (contact := next(found, None)) is None:
                raise actors.lost(f"{self._address} has left the cluster")
            self._contact = contact
        [(value, error)] = connection.call([self._contact], encode_call(actors.exchange, batch, {})).wait()
        if value is None:
            raise error or actors.lost("it gave no answer")
        outcomes: list[actors.Outcome] = _core.loads(value)
        return outcomes

    def _fail(self, stream: _Stream, cause: Exception) -> None:
        """Nobody knows which of the waiting calls ran, so all fail, and later ones start a new stream."""
        from whimbrel._errors import KilledWorker

        def fail() -> None:
            if isinstance(cause, KilledWorker | ConnectionError):
                raise actors.lost(str(cause)) from cause
            raise cause

        with self._lock:
            if self._stream is stream:
                self._stream, self._contact = _Stream(), None
            waiting, stream.waiting, stream.unsent = stream.waiting, {}, []
        for pending, _ in waiting.values():
            pending.set_result(fail)


class _Stream:
    def __init__(self) -> None:
        self.name = os.urandom(16).hex()
        self.unsent: list[actors.Call] = []
        # Each call keeps its handle, and so its actor.
        self.waiting: dict[int, tuple[_Pending, Actor]] = {}
        self.batches = 0
        self.requests = 0
        self.senders = 0

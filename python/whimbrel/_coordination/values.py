"""``Event``, ``Variable`` and ``Queue``."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Self

from whimbrel._coordination.calls import Entry, Shared, ask, finish, fresh_name, pack, spell, unpack
from whimbrel._options import Duration, seconds
from whimbrel._steps import Steps, run_async

if TYPE_CHECKING:
    from whimbrel._client import Client


class _Named(Shared):
    def __init__(self, name: Any = None, client: Client | None = None) -> None:
        self.name = name or fresh_name(type(self).__name__.lower())
        self._spelled = spell(self.name)
        self._given = client

    def _do(self, verb: str, *args: object) -> Steps[None]:
        yield from ask(self.client, verb, *args)

    def _do_unawaited(self, verb: str, *args: object) -> None:
        """For what Dask's users never await. Later calls of the same client come after it."""
        if self.client.status == "running":
            call = self.client._coordinator.call(verb, *args)
            if not self.client.asynchronous:
                self.client._run(finish(call))

    def _values(self, verb: str, *args: object, timeout: float | None) -> Steps[list[Any]]:
        client = self.client

        def use(entries: list[Entry]) -> list[Any]:
            return [unpack(client, entry) for entry in entries]

        values: list[Any] | None = yield from ask(client, verb, *args, timeout=timeout, use=use)
        if values is None:
            raise TimeoutError(f"{self!r} gave nothing within {timeout} s")
        return values

    def _value(self, verb: str, *args: object, timeout: float | None) -> Steps[Any]:
        return (yield from self._values(verb, *args, timeout=timeout))[0]

    def __await__(self) -> Generator[Any, None, Self]:
        yield from ()
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name,)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.name!r}>"


class Event(_Named):
    """A flag that all clients and tasks that use ``name`` can set, clear and wait for.

    >>> with Client(n_workers=1) as client:
    ...     waiting = client.submit(Event.wait, Event("go"))
    ...     Event("go").set()
    ...     waiting.result()
    True
    """

    def wait(self, timeout: Duration | None = None) -> Any:
        """Returns True once the event is set, or False after ``timeout``."""

        def steps(limit: float | None) -> Steps[bool]:
            return bool((yield from ask(self.client, "await", "event", self._spelled, timeout=limit)))

        return self.client._run(steps(seconds(timeout)))

    def set(self) -> Any:
        """Sets the event, and wakes all who wait for it."""
        return self.client._run(self._do("store", "event", [([self._spelled], (b"", []))], True))

    def clear(self) -> Any:
        """Clears the event."""
        return self.client._run(self._do("remove", "event", [self._spelled]))

    def is_set(self) -> Any:
        """Whether the event is set."""
        return self.client._run(ask(self.client, "read", "event", [[self._spelled]], use=bool))


class Variable(_Named):
    """A value that all clients and tasks that use ``name`` share. Futures in it keep their results.

    >>> with Client(n_workers=1) as client:
    ...     Variable("best").set(client.submit(abs, -3))
    ...     Variable("best").get().result()
    3
    """

    def set(
        self, value: object, timeout: Duration | None = "30 s", *, asynchronous: bool | None = None
    ) -> Any:
        """Replaces the value. If the scheduler has not confirmed it within ``timeout``, this raises."""
        steps = self._set(value, pack(value))
        return self.client._run(steps, asynchronous, seconds(timeout))

    def _set(self, _held: object, packed: object) -> Steps[None]:
        # `_held` keeps its futures alive until the scheduler has them.
        yield from self._do("store", "variable", [([self._spelled], packed)], True)

    def get(self, timeout: Duration | None = None, *, asynchronous: bool | None = None) -> Any:
        """Returns the value once there is one, or raises ``TimeoutError`` after ``timeout``."""
        steps = self._value("await", "variable", self._spelled, timeout=seconds(timeout))
        return self.client._run(steps, asynchronous)

    def delete(self) -> None:
        """Removes the value, and lets go of its futures."""
        self._do_unawaited("remove", "variable", [self._spelled])


class Queue(_Named):
    """A queue for all clients and tasks that use ``name``. Futures in it keep their results.

    Each item goes to one getter, and getters and putters are served in order. The first to open
    the queue sets its ``maxsize``, where 0 is no limit.

    >>> with Client(n_workers=1) as client:
    ...     work = Queue("work")
    ...     work.put({"page": 1})
    ...     client.submit(Queue.get, work).result()
    {'page': 1}
    """

    # The client through which this object has opened the queue.
    _opened: Client | None = None

    def __init__(self, name: Any = None, client: Client | None = None, maxsize: int = 0) -> None:
        self._restore(name, maxsize)
        self._given = client
        with contextlib.suppress(RuntimeError):
            client = self.client
        if client is not None and client.status == "running":
            self._opened = client
            self._do_unawaited("open", self._spelled, self._capacity)

    def _restore(self, name: Any, maxsize: int) -> Self:
        super().__init__(name)
        self.maxsize = maxsize
        self._capacity = max(operator.index(maxsize), 0)
        return self

    def _open(self) -> Client:
        if (client := self.client) is not self._opened:
            client._coordinator.call("open", self._spelled, self._capacity)
            self._opened = client
        return client

    def put(self, value: object, timeout: Duration | None = None, *, asynchronous: bool | None = None) -> Any:
        """Adds the value once there is room. After a ``TimeoutError`` it has not been added."""

        def steps(_held: object, packed: object, limit: float | None) -> Steps[None]:
            if not (yield from ask(self._open(), "put", self._spelled, packed, timeout=limit)):
                raise TimeoutError(f"{self!r} had no room within {limit} s")

        return self.client._run(steps(value, pack(value), seconds(timeout)), asynchronous)

    def get(
        self, timeout: Duration | None = None, batch: bool | int = False, *, asynchronous: bool | None = None
    ) -> Any:
        """Takes the next value. After a ``TimeoutError`` nothing has been taken.

        With ``batch=True`` it returns a list of all that are there, and with a number, that many.
        """
        count = 1 if batch is False else None if batch is True else operator.index(batch)
        if count is not None and count < 0:
            raise ValueError(f"batch={batch!r} is negative")
        take = self._value if batch is False else self._values
        return self._open()._run(take("take", self._spelled, count, timeout=seconds(timeout)), asynchronous)

    def qsize(self, *, asynchronous: bool | None = None) -> Any:
        """How many values are in the queue."""
        return self.client._run(ask(self._open(), "length", self._spelled), asynchronous)

    def close(self) -> None:
        """Lets go of the queue. It is dropped, with its values, once all who opened it have closed it."""
        if self._opened is not None:
            self._opened = None
            self._do_unawaited("close", self._spelled)

    def __await__(self) -> Generator[Any, None, Self]:
        yield from run_async(ask(self._open(), "length", self._spelled)).__await__()
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unopened, (type(self), self.name, self.maxsize)


def _unopened(cls: type[Queue], name: Any, maxsize: int) -> Queue:
    """A copy opens the queue on first use, so that loading one needs no client."""
    return cls.__new__(cls)._restore(name, maxsize)

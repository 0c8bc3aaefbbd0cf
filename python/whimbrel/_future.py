"""``Future``, and the finding of futures inside containers."""

from __future__ import annotations

import builtins
import contextlib
import functools
import sys
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from whimbrel import _core
from whimbrel._options import Duration, seconds
from whimbrel._steps import Steps, just, run_async

if TYPE_CHECKING:
    from types import TracebackType

    from whimbrel._client import Client

T = TypeVar("T")
Key: TypeAlias = "str | int | float | tuple[Key, ...]"

# Pickling a pending future waits this long, at most, for the scheduler to learn its key.
_FLUSH_PATIENCE_S = 5.0


class Future(_core.Future, Generic[T]):
    """A task's result, present or to come. The cluster keeps it while a future refers to it.

    ``submit``, ``map`` and ``scatter`` make futures. ``Future(key, client)`` makes one for a task
    that the cluster has already. With no client, as after unpickling, it takes one on first use.

    With an asynchronous client, the methods that wait return something to await.
    """

    _type: builtins.type | None = None
    # The reason and message that were given to `cancel`.
    _cancel_note: tuple[str | None, str | None] = (None, None)

    def __init__(self, key: Key, client: Client | None = None) -> None:
        self._bind(key, client)

    @property
    def client(self) -> Client:
        """The client that the future belongs to."""
        if self._client is None:
            from whimbrel._current import get_client

            self.bind_client(get_client())
        return self._client  # type: ignore[no-any-return]

    executor = client

    def bind_client(self, client: Client) -> None:
        """Makes the future one of ``client``'s."""
        if client is not self._client:
            self._bind(self.key, client)

    def done(self) -> bool:
        """Whether the task has finished, failed or been cancelled."""
        return self._bound_status() != "pending"

    def cancelled(self) -> bool:
        """Whether the task was cancelled."""
        return self._bound_status() == "cancelled"

    def result(self, timeout: Duration | None = None) -> T:
        """Waits for the task, and returns its result or raises its error.

        After ``timeout`` it raises ``TimeoutError``, and the task goes on.
        """
        client = self._client or self.client
        limit = None if timeout is None else seconds(timeout)
        if client._loop is not None and client.asynchronous:
            return client._run(just(self._fetch()), timeout=limit)  # type: ignore[no-any-return]
        try:
            value: T = self._wait_result(limit)
            return value
        finally:
            client._report_events()

    def exception(self, timeout: Duration | None = None, *, asynchronous: bool | None = None) -> Any:
        """Waits for the task, and returns its error, or None if it finished or was cancelled."""
        return self.client._run(self._error_steps(), asynchronous, seconds(timeout))

    def traceback(self, timeout: Duration | None = None, *, asynchronous: bool | None = None) -> Any:
        """Waits for the task, and returns the remote traceback of its error, or None."""

        def steps() -> Steps[TracebackType | None]:
            error = yield from self._error_steps()
            return None if error is None else error.__traceback__

        return self.client._run(steps(), asynchronous, seconds(timeout))

    def logs(self, *, asynchronous: bool | None = None) -> Any:
        """What the task has written so far, as text. ``.attempts`` has it by attempt.

        ``.stdout`` and ``.stderr`` have each stream alone. Of an attempt, 1 MiB is kept.
        """
        return self.client._run(self.client._task_log(self.key), asynchronous)

    def cancel(self, reason: str | None = None, msg: str | None = None, **kwargs: Any) -> Any:
        """Cancels the task, as ``Client.cancel`` does."""
        return self.client.cancel([self], reason=reason, msg=msg, **kwargs)

    def retry(self, **kwargs: Any) -> Any:
        """Runs the task again if it failed, as ``Client.retry`` does."""
        return self.client.retry([self], **kwargs)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        """Calls ``fn(future)`` on a separate thread once the task has ended, in whatever way."""
        from whimbrel._callbacks import call_when_done

        call_when_done(self, fn)

    @property
    def type(self) -> builtins.type | None:
        """The type of the result, or None unless the task has finished. It may fetch the result."""
        if self._type is None and self.status == "finished":
            self._type = builtins.type(self._wait_result(None))
        return self._type

    def _bound_status(self) -> str | None:
        if self._client is None:
            self.bind_client(self.client)
        return self.status

    def _error_steps(self) -> Steps[BaseException | None]:
        yield _core.ended([self])
        return self._exception() if self.status == "error" else None

    def __await__(self) -> Generator[Any, None, T]:
        return run_async(just(self._fetch())).__await__()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.status == "pending":
            # Whoever gets the key may ask the scheduler for it before our own row has arrived.
            with contextlib.suppress(Exception):
                self.client._connection.flush().wait(_FLUSH_PATIENCE_S)
        return Future, (self.key,)

    def __setattr__(self, name: str, value: object) -> None:
        self._track()
        super().__setattr__(name, value)

    def _known_type(self) -> str | None:
        """The name of the result's type, if that takes no fetch."""
        kind = self._type
        if kind is None and self._is_at_hand():
            with contextlib.suppress(Exception):
                kind = self.type
        if kind is None or self.status != "finished":
            return None
        return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")

    def __repr__(self) -> str:
        kind = f" type: {name}," if (name := self._known_type()) else ""
        return f"<Future: {self.status},{kind} key: {self.key}>"

    def _repr_html_(self) -> str:
        from whimbrel._html import future_view

        return future_view(self)

    # Dask knows a future as an instance of its TaskRef. That cannot be a base class, since Dask is
    # optional and its layout differs from ours, but `isinstance` also believes `__class__`.

    @property  # type: ignore[misc]
    def __class__(self) -> builtins.type:
        task_ref = getattr(sys.modules.get("dask._task_spec"), "TaskRef", None)
        return builtins.type(self) if task_ref is None else _disguise(task_ref)

    def __dask_tokenize__(self) -> object:
        return "whimbrel.Future", self.key

    def substitute(self, subs: dict[Any, Any], key: Key | None = None) -> Any:
        """Part of Dask's ``TaskRef``: what takes the future's place when a graph is rewritten."""
        return sys.modules["dask._task_spec"].TaskRef.substitute(self, subs, key)


@functools.cache
def _disguise(task_ref: type) -> type:
    def construct(_: type, *args: Any, **kwargs: Any) -> Future[Any]:
        return Future(*args, **kwargs)

    return type("Future", (task_ref,), {"__module__": __name__, "__new__": construct})


def futures_of(o: object, client: Client | None = None) -> list[Future[Any]]:
    """The futures in ``o``, once each: a future, a Dask collection, or containers of those.

    With ``client``, it raises if one of them is cancelled.
    """
    found: dict[Future[Any], None] = {}
    pending, seen = [o], {}
    while pending:
        item = pending.pop()
        if isinstance(item, Future):
            found[item] = None
        elif id(item) not in seen and (parts := _parts(item)):
            seen[id(item)] = item
            pending.extend(reversed(parts))
    if client is not None:
        for future in found:
            if future.cancelled() and (error := future._exception()):
                raise error
    return list(found)


def _parts(item: Any) -> list[Any]:
    if isinstance(item, list | tuple | set | frozenset | type({}.values()) | type({}.keys())):
        return list(item)
    if isinstance(item, dict):
        return list(item.values())
    if (jobs := sys.modules.get("whimbrel._jobs.job")) is not None and isinstance(item, jobs.Job):
        return list(item.futures)
    if (spec := sys.modules.get("dask._task_spec")) is None or isinstance(item, type):
        return []
    if isinstance(item, spec.Task):
        return [*item.args, *item.kwargs.values()]
    if isinstance(item, spec.DataNode):
        return [item.value]
    if hasattr(item, "__dask_graph__") and (graph := item.__dask_graph__()) is not None:
        return list(graph.values())
    return []

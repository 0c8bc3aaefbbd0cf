"""Making tasks, and cancelling and retrying them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import TYPE_CHECKING, Any, TypeVar

from whimbrel import _core
from whimbrel._client.base import Base
from whimbrel._future import Future, Key, futures_of
from whimbrel._gang.client import Ganging
from whimbrel._options import NO_LIMITS, Duration, Limits, Workers, change_limits, task_options, whole_number
from whimbrel._steps import already, just

if TYPE_CHECKING:
    from whimbrel._client import Client

T = TypeVar("T")

_modules = sys.modules
_ANNOTATIONS = ("workers", "resources", "retries", "priority", "allow_other_workers")


class Submitting(Ganging):
    """What a client shares with the objects that ``options`` returns."""

    _connection: _core.Connection
    _limits = NO_LIMITS
    _plain_options = task_options()

    def submit(
        self,
        func: Callable[..., T],
        *args: Any,
        key: Key | None = None,
        workers: Workers = None,
        resources: Mapping[str, float] | None = None,
        retries: int | None = None,
        priority: int = 0,
        fifo_timeout: Duration = "100 ms",
        allow_other_workers: bool = False,
        actor: bool = False,
        actors: bool = False,
        pure: bool = True,
        **kwargs: Any,
    ) -> Future[T]:
        """Runs ``func(*args, **kwargs)`` on the cluster, and returns its future at once.

        A future among the arguments, also inside lists, tuples, sets and dicts, stands for its result.

        ``key`` names the task. Without it, equal calls share one task unless ``pure`` is False.
        ``workers`` are the addresses, names or hosts that may run it; with ``allow_other_workers``
        they are only preferred. ``resources`` are what it takes while it runs, such as ``{"GPU": 1}``.
        ``retries`` is how many more times to run it if it raises. A higher ``priority`` starts first.
        Equal priorities start in order of submission, which satisfies any ``fifo_timeout``.
        """
        if not callable(func):
            raise TypeError(f"the first argument of submit must be callable, not {func!r}")
        actor = actor or actors
        if (
            workers is None
            and resources is None
            and not (retries or priority or allow_other_workers or actor)
            and not ("dask.base" in _modules and _annotations())
        ):
            return self._connection.submit(func, args, kwargs, key, self._plain_options, pure)
        options = self._task_options(workers, resources, retries, priority, allow_other_workers, actor)
        return self._connection.submit(func, args, kwargs, key, options, pure and not actor)

    def map(
        self,
        func: Callable[..., T],
        *iterables: Iterable[Any],
        key: str | list[Key] | None = None,
        workers: Workers = None,
        retries: int | None = None,
        resources: Mapping[str, float] | None = None,
        priority: int = 0,
        allow_other_workers: bool = False,
        fifo_timeout: Duration = "100 ms",
        actor: bool = False,
        actors: bool = False,
        pure: bool = True,
        batch_size: int | None = None,
        **kwargs: Any,
    ) -> list[Future[T]]:
        """Submits ``func`` for each row of ``zip(*iterables)``, and returns the futures in order.

        ``key`` is a prefix for the keys, or a list with a key for each row. Rows go to the scheduler
        while the rest are encoded, ``batch_size`` at a time if that is given. The other arguments
        are those of ``submit``.
        """
        if not callable(func):
            raise TypeError(f"the first argument of map must be callable, not {func!r}")
        if not (key is None or isinstance(key, str | list)):
            raise TypeError(f"key={key!r} must be a prefix, or a list with a key for each row")
        if isinstance(key, list):
            lengths = [len(column) for column in iterables if isinstance(column, Sized)]
            if lengths and len(lengths) == len(iterables) and len(key) != min(lengths):
                raise ValueError(f"key= lists {len(key)} keys for {min(lengths)} rows")
        actor = actor or actors
        options = self._task_options(workers, resources, retries, priority, allow_other_workers, actor)
        batch_rows = whole_number(batch_size, "batch_size", 1) if batch_size else None
        return self._connection.map(
            func, iterables, kwargs, key or None, options, pure and not actor, batch_rows
        )

    def job(
        self,
        name: str,
        fn: Callable[..., Any],
        rows: Iterable[Any],
        *,
        retries: int = 0,
        max_fails: int | None = None,
        workers: Workers = None,
        resources: Mapping[str, float] | None = None,
        priority: int = 0,
        allow_other_workers: bool = False,
    ) -> Any:
        """Runs ``fn(row)`` for each row, as a named ``Job`` that outlives this client.

        The scheduler saves each result. Calling it again runs only the rows that have none, and
        raises if ``fn`` is not the job's function. Once more than ``max_fails`` rows have failed, the
        rest are cancelled. The other arguments are those of ``submit``.

        >>> job = client.job("lengths", len, ["a", "bb", 3])
        >>> job.wait()["failed"]
        1
        >>> client.gather(job.retry(fn=lambda row: len(str(row))).futures)
        [1, 2, 1]
        """
        from whimbrel._jobs.job import start

        options = self._task_options(workers, resources, retries, priority, allow_other_workers, False)
        return start(self._connection.client, name, fn, rows, options, max_fails)

    def options(
        self,
        *,
        time_limit: Duration | None = None,
        time_request: Duration | None = None,
        cpus: int | None = None,
        memory: int | str | None = None,
    ) -> ClientOptions:
        """Returns an object whose ``submit`` and ``map`` make tasks with these options.

        A task that runs for longer than ``time_limit`` is stopped, and fails with ``TimeLimitError``.
        ``time_request`` is how long it should take, which guides placement until that is measured.
        ``cpus`` slots and ``memory`` are booked on its worker while it runs.

        >>> client.options(time_limit="30s", cpus=2, memory="1GB").submit(abs, -1).result()
        1
        """
        limits = change_limits(self._limits, time_limit, time_request, cpus, memory)
        return ClientOptions(self._connection.client, limits)

    def _task_options(
        self,
        workers: Workers,
        resources: Mapping[str, float] | None,
        retries: int | None,
        priority: int,
        allow_other_workers: bool,
        actor: bool,
    ) -> _core.Options:
        values = (workers, resources, retries, priority, allow_other_workers)
        chosen: dict[str, Any] = dict(zip(_ANNOTATIONS, values, strict=True))
        for name, value in _annotations().items():
            if name in chosen and (workers is None if name == "workers" else not chosen[name]):
                chosen[name] = value
        return task_options(self._limits, actor=actor, **chosen)


class ClientOptions(Submitting):
    """A client's ``submit`` and ``map``, with the options that were given to ``Client.options``."""

    def __init__(self, client: Client, limits: Limits) -> None:
        self.client = client
        self._connection = client._connection
        self._limits = limits
        self._plain_options = task_options(limits)

    def __repr__(self) -> str:
        given = (f"{name}={value}" for name, value in self._limits._asdict().items() if value is not None)
        return f"<ClientOptions: {', '.join(given)}>"


class Tasks(Base):
    def cancel(
        self,
        futures: Any,
        asynchronous: bool | None = None,
        force: bool = False,
        reason: str | None = None,
        msg: str | None = None,
    ) -> Any:
        """Cancels the tasks and all that depend on them, and stops those that are running.

        Without ``force``, a task that another client holds goes on for that client. ``reason`` and
        ``msg`` appear in the futures' errors.
        """
        found = futures_of(futures)
        if reason or msg:
            for future in found:
                future._cancel_note = reason, msg
        self._connection.cancel(found, force)
        return self._run(already(None), asynchronous)

    def retry(self, futures: Any, asynchronous: bool | None = None) -> Any:
        """Runs failed tasks again, with the failed inputs behind them."""
        return self._run(just(self._connection.retry(futures_of(futures))), asynchronous)

    def futures_of(self, futures: Any) -> list[Future[Any]]:
        """The futures in containers or Dask collections. It raises if one is cancelled."""
        return futures_of(futures, self._connection.client)


def _annotations() -> Mapping[str, Any]:
    """What the enclosing ``dask.annotate`` blocks say."""
    get_annotations = getattr(_modules.get("dask.base"), "get_annotations", dict)
    return get_annotations()

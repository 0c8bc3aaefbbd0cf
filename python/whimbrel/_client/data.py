"""Moving values: from the cluster, to it, and between its workers."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, MappingView
from typing import Any

from whimbrel import _core
from whimbrel._client.queries import Queries
from whimbrel._future import Future, futures_of
from whimbrel._options import Duration, NoDefault, Workers, no_default, whole_number, worker_names
from whimbrel._steps import Steps, just

_SEQUENCES = (list, tuple, set, frozenset)
# A subclass that holds a future comes back as its built-in base.
_OTHER_CONTAINERS: Any = (*_SEQUENCES, deque, MappingView)
_WORKER_POLL_S = 0.05


class Data(Queries):
    def gather(
        self,
        futures: Any,
        errors: str = "raise",
        direct: bool | None = None,
        asynchronous: bool | None = None,
    ) -> Any:
        """Waits for the futures, and returns ``futures`` with each replaced by its result.

        They may be nested in lists, tuples, sets, deques and dicts, beside other values. A dict's view
        gives a list, and an iterator a generator. The first failure is raised, unless ``errors`` is
        "skip": then futures that failed, or whose results cannot be brought here, are left out of a
        list at the top, and are None elsewhere. Values come straight from workers that can be
        reached, and otherwise through the scheduler, whatever ``direct`` says.
        """
        if errors not in ("raise", "skip"):
            raise ValueError(f"errors={errors!r} must be 'raise' or 'skip'")
        if isinstance(futures, Iterator):
            return (self.gather(item, errors, direct, asynchronous) for item in futures)
        if errors == "skip":
            return self._run(self._gather_finished(futures), asynchronous)

        found = None
        operation = self._connection.gather(tuple(futures)) if type(futures) is list else None
        if operation is None:
            operation = self._connection.gather(found := _nested_futures(futures))
        assert operation is not None

        def arrange(results: list[Any]) -> Any:
            return results if found is None else _replace(futures, dict(zip(found, results, strict=True)).get)

        def steps() -> Steps[Any]:
            return arrange((yield operation))

        if self.asynchronous if asynchronous is None else asynchronous:
            return self._run(steps(), True)
        try:
            # With no generator in between, a task's StopIteration arrives as it is.
            return arrange(operation.wait())
        finally:
            self._report_events()

    def _gather_finished(self, futures: Any) -> Steps[Any]:
        found = _nested_futures(futures)
        yield _core.ended(found)
        results: dict[Future[Any], Any] = {}
        batches = [found]
        while batches:
            batch = tuple(future for future in batches.pop() if future.status == "finished")
            operation = self._connection.gather(batch)
            try:
                results.update(zip(batch, (yield operation), strict=True))
            except Exception as error:
                from whimbrel._errors import ClosedClientError

                if isinstance(error, ClosedClientError):
                    raise
                # A result has been lost since the wait, or will not pickle or load. Halving finds it.
                yield _core.ended(batch)
                if half := len(batch) // 2:
                    batches += [batch[half:], batch[:half]]
        if isinstance(futures, list | MappingView):
            items: Any = futures
            futures = [item for item in items if not isinstance(item, Future) or item in results]
        return _replace(futures, results.get)

    def scatter(
        self,
        data: Any,
        workers: Workers = None,
        broadcast: bool | int = False,
        direct: bool | None = None,
        hash: bool = True,
        timeout: Duration | NoDefault | None = no_default,
        asynchronous: bool | None = None,
    ) -> Any:
        """Puts values on workers, and returns their futures.

        A list, tuple or set gives the same kind of container with a future for each item. A dict
        gives a dict of futures that have its keys. Anything else gives one future.

        Values are dealt out among ``workers``. With ``broadcast`` each of them gets every value, or
        if it is a number, so many do. Equal values share a key unless ``hash`` is False. ``timeout``
        is how long to wait for a worker to join. ``direct`` is as in ``gather``.
        """
        if isinstance(data, Iterator):
            raise TypeError("scatter does not take an iterator\nhint: pass a list")
        if isinstance(data, range):
            data = list(data)
        names, limit = worker_names(workers), self._patience(timeout)
        replicas = (
            None if isinstance(broadcast, bool) or not broadcast else whole_number(broadcast, "broadcast", 1)
        )
        kind = type(data)
        is_many = kind in _SEQUENCES or _is_named_tuple(data)
        values = (
            list(data.items()) if kind is dict else [(None, item) for item in (data if is_many else [data])]
        )

        def steps() -> Steps[Any]:
            if values:
                yield from self._find_worker(names, limit)
            futures = yield self._connection.scatter(values, hash, names, broadcast is True)
            if replicas:
                yield self._connection.replicate(futures, replicas, names, False)
            if kind is dict:
                return dict(zip(data, futures, strict=True))
            return _rebuild(data, futures) if is_many else futures[0]

        return self._run(steps(), asynchronous)

    def _find_worker(self, names: list[str], timeout: float | None) -> Steps[None]:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not (yield from self._workers(names or None)):
            if time.monotonic() >= deadline:
                among = f" among {names}" if names else ""
                raise TimeoutError(f"scatter found no worker{among} within {timeout:g} s")
            yield _core.pause(_WORKER_POLL_S)

    def replicate(
        self,
        futures: Any,
        n: int | None = None,
        workers: Workers = None,
        branching_factor: int = 2,
        *,
        asynchronous: bool | None = None,
    ) -> Any:
        """Waits for the futures, and then keeps each result on exactly ``n`` of ``workers``.

        By default that is on every worker. The scheduler chooses the source of each copy, so
        ``branching_factor`` can only be left as it is.
        """
        if branching_factor != 2:
            raise NotImplementedError("replicate(branching_factor=...) is not supported")
        found, names = futures_of(futures), worker_names(workers)
        replicas = None if n is None else whole_number(n, "n", 1)

        def steps() -> Steps[None]:
            yield from _finished(found)
            yield self._connection.replicate(found, replicas, names, True)

        return self._run(steps(), asynchronous)

    def rebalance(
        self, futures: Any = None, workers: Workers = None, *, asynchronous: bool | None = None
    ) -> Any:
        """Spreads the results of ``futures``, or all results, evenly by size over ``workers``."""
        names = worker_names(workers)
        if futures is None:
            return self._run(just(self._connection.rebalance(None, names)), asynchronous)
        found = futures_of(futures)

        def steps() -> Steps[None]:
            yield from _finished(found)
            yield self._connection.rebalance(found, names)

        return self._run(steps(), asynchronous)


def _finished(futures: list[Future[Any]]) -> Steps[None]:
    yield _core.ended(futures)
    for future in futures:
        if future.status != "finished" and (error := future._exception()):
            raise error


def _is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _rebuild(container: Any, items: list[Any]) -> Any:
    return type(container)(*items) if _is_named_tuple(container) else type(container)(items)


def _nested_futures(value: Any) -> tuple[Future[Any], ...]:
    found: dict[Future[Any], None] = {}
    _replace(value, found.setdefault)
    return tuple(found)


def _replace(value: Any, replacement: Callable[[Future[Any]], Any]) -> Any:
    if isinstance(value, Future):
        return replacement(value)
    if type(value) in _SEQUENCES or _is_named_tuple(value):
        return _rebuild(value, [_replace(item, replacement) for item in value])
    if isinstance(value, dict):
        # A copy keeps the subclass, and what it holds beside its items.
        replaced = value.copy()
        for key, item in value.items():
            replaced[key] = _replace(item, replacement)
        return replaced
    if isinstance(value, _OTHER_CONTAINERS):
        before = list(value)
        after = [_replace(item, replacement) for item in before]
        if isinstance(value, MappingView):
            return after
        if any(new is not old for old, new in zip(before, after, strict=True)):
            if isinstance(value, deque):
                return deque(after, value.maxlen)
            return next(kind for kind in _SEQUENCES if isinstance(value, kind))(after)
    return value

"""Acting on workers: running a function on each, waiting for them, retiring and restarting them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from whimbrel import _core, _options
from whimbrel._client.queries import Queries, aliases, describe_worker
from whimbrel._options import Duration, NoDefault, is_default, no_default, seconds, whole_number, worker_names
from whimbrel._steps import Steps

if TYPE_CHECKING:
    from whimbrel._core import _WorkerInfo

# A restart is given so many times the client's timeout, as in Dask.
_RESTART_TIMEOUTS = 4
# How long to spend on counting the workers for the message of a timeout.
_COUNT_PATIENCE_S = 1.0


class Workers(Queries):
    def run(
        self,
        function: Callable[..., Any],
        *args: Any,
        workers: _options.Workers = None,
        wait: bool = True,
        nanny: bool = False,
        on_error: str = "raise",
        **kwargs: Any,
    ) -> Any:
        """Calls ``function`` on each worker, outside any slot, and returns the results by address.

        A parameter named ``dask_worker`` is given the worker. A coroutine function is awaited, or with
        ``wait=False`` only started. ``on_error`` says what to do with an error: "raise" it, "return"
        it as that worker's result, or "ignore" that worker.
        """
        from whimbrel._executor.calls import encode_call

        if nanny:
            raise NotImplementedError(
                "run(nanny=True) is not supported: the process that owns an executor is Rust"
            )
        if on_error not in ("raise", "return", "ignore"):
            raise ValueError(f"on_error={on_error!r} must be 'raise', 'return' or 'ignore'")
        asynchronous = kwargs.pop("asynchronous", None)
        timeout = seconds(kwargs.pop("callback_timeout", None), "callback_timeout")
        payload = encode_call(function, args, kwargs, wait)

        def steps() -> Steps[dict[str, Any] | None]:
            chosen = yield from self._python_workers() if workers is None else self._named_workers(workers)
            outcomes = yield self._connection.call([info["contact"] for info in chosen], payload)
            results = {}
            for info, (value, error) in zip(chosen, outcomes, strict=True):
                if error is None:
                    results[info["address"]] = _core.loads(value)
                elif on_error == "raise":
                    raise error
                elif on_error == "return":
                    results[info["address"]] = error
            return results if wait else None

        return self._run(steps(), asynchronous, timeout)

    def wait_for_workers(self, n_workers: int, timeout: Duration | None = None) -> Any:
        """Waits until the cluster has at least ``n_workers`` workers."""
        if not isinstance(n_workers, int) or n_workers < 1:
            raise ValueError(f"n_workers={n_workers!r} must be a positive integer")
        limit = seconds(timeout) or None

        def steps() -> Steps[None]:
            try:
                yield self._connection.workers(n_workers)
            except TimeoutError:
                from whimbrel._errors import WorkerStartTimeoutError

                present = len(self._connection.workers(0).wait(_COUNT_PATIENCE_S))
                raise WorkerStartTimeoutError(present, n_workers, limit or 0) from None

        return self._run(steps(), timeout=limit)

    def retire_workers(
        self,
        workers: _options.Workers = None,
        close_workers: bool = True,
        *,
        names: _options.Workers = None,
        n: int | None = None,
        memory_ratio: float = 2,
        asynchronous: bool | None = None,
    ) -> Any:
        """Moves the results of these workers to others, closes them, and describes each by address.

        One whose results have nowhere to go stays. With neither ``workers`` nor ``names``, it takes
        the ``n`` least busy, or else all idle ones that can go while the rest have ``memory_ratio``
        times the memory that the results need.
        """
        if not close_workers:
            raise NotImplementedError(
                "retire_workers(close_workers=False) is not supported: a retired worker ends"
            )
        count = None if n is None else whole_number(n, "n", 0)

        def steps() -> Steps[dict[str, dict[str, Any]]]:
            if workers is None and names is None:
                chosen = _spare_workers((yield from self._workers()), count, memory_ratio)
            else:
                chosen = yield from self._workers([*worker_names(workers), *worker_names(names)])
            retired = (yield self._connection.retire([info["address"] for info in chosen])) if chosen else []
            return {info["address"]: describe_worker(info) for info in retired}

        return self._run(steps(), asynchronous)

    def restart(
        self, timeout: Duration | NoDefault | None = no_default, wait_for_workers: bool = True
    ) -> Any:
        """Cancels every task of every client, drops all results, and replaces every executor.

        The workers themselves stay, so there are none to wait for, whatever ``wait_for_workers`` says.
        """
        limit = _RESTART_TIMEOUTS * self._timeout if is_default(timeout) else seconds(timeout)

        def steps() -> Steps[None]:
            try:
                yield self._connection.restart()
            except TimeoutError:
                raise TimeoutError(f"not every worker had restarted after {limit:g} s") from None

        return self._run(steps(), timeout=limit)

    def restart_workers(
        self,
        workers: list[str],
        timeout: Duration | NoDefault | None = no_default,
        raise_for_error: bool = True,
    ) -> Any:
        """Replaces the executors of these workers, and gives "OK" or "timed out" for each as it was named.

        Stored results stay. Tasks that were running run again, and are charged as for a crash.
        """
        from whimbrel._executor import restarting

        names = worker_names(workers)
        limit = _RESTART_TIMEOUTS * self._timeout if is_default(timeout) else seconds(timeout)

        def steps() -> Steps[dict[str, str]]:
            chosen = yield from self._named_workers(names)
            done: set[str] = set()
            try:
                if not all((yield from self._call_each(chosen, restarting.has_process)).values()):
                    raise ValueError("a worker with processes=False has no executor to restart")
                yield from self._replace_executors(chosen, done)
            except TimeoutError:
                if raise_for_error:
                    late = len(chosen) - len(done)
                    raise TimeoutError(f"{late} of the workers had not restarted after {limit:g} s") from None
            late_names = {name for info in chosen if info["address"] not in done for name in aliases(info)}
            given = [workers] if isinstance(workers, str) else workers
            return {name: "timed out" if str(name) in late_names else "OK" for name in given}

        return self._run(steps(), timeout=limit)

    def _replace_executors(self, infos: list[_WorkerInfo], done: set[str]) -> Steps[None]:
        """Adds each worker's address to ``done`` once its new executor answers."""
        from whimbrel._executor import restarting
        from whimbrel._executor.calls import encode_call

        # Each call fails, as its executor ends.
        yield self._connection.call([info["contact"] for info in infos], encode_call(restarting.end, (), {}))
        for info in infos:
            done.update((yield from self._call_each([info], restarting.has_process)))

    def _python_workers(self) -> Steps[list[_WorkerInfo]]:
        return [info for info in (yield from self._workers()) if info["runs_python"]]

    def _call_each(
        self, infos: list[_WorkerInfo], function: Callable[..., Any], *args: object
    ) -> Steps[dict[str, Any]]:
        """What the call gives in each worker's executor, by address. The first error is raised."""
        from whimbrel._executor.calls import encode_call

        payload = encode_call(function, args, {})
        outcomes = yield self._connection.call([info["contact"] for info in infos], payload)
        for _, error in outcomes:
            if error is not None:
                raise error
        return {info["address"]: _core.loads(value) for info, (value, _) in zip(infos, outcomes, strict=True)}

    def _named_workers(self, workers: _options.Workers) -> Steps[list[_WorkerInfo]]:
        """Like ``_workers``, but each name must be that of a worker."""
        names = None if workers is None else worker_names(workers)
        chosen = yield from self._workers(names)
        if unknown := set(names or ()).difference(*map(aliases, chosen)):
            raise ValueError(f"no worker is called {sorted(unknown)}\nhint: client.nthreads() lists them")
        return chosen


def _spare_workers(workers: list[_WorkerInfo], count: int | None, memory_ratio: float) -> list[_WorkerInfo]:
    workers = sorted(workers, key=lambda info: (info["attempts"], info["replica_bytes"]))
    if count is not None:
        return workers[:count]
    needed_bytes = memory_ratio * sum(info["replica_bytes"] for info in workers)
    spare = []
    for position, info in enumerate(workers):
        rest = workers[position + 1 :]
        if info["attempts"] or sum(other["memory_limit_bytes"] or 2**63 for other in rest) < needed_bytes:
            break
        spare.append(info)
    return spare

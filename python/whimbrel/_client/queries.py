"""Asking the scheduler how workers and tasks stand."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

from whimbrel import _core
from whimbrel._client.lifecycle import Lifecycle
from whimbrel._coordination.calls import ask, spell
from whimbrel._coordination.client import Coordinating
from whimbrel._future import Future, Key, futures_of
from whimbrel._options import Workers, worker_names
from whimbrel._steps import Steps, just, run_blocking

if TYPE_CHECKING:
    from whimbrel._client import Client
    from whimbrel._core import _TaskInfo, _WorkerInfo
    from whimbrel._rpc import rpc

# A repr never waits longer than this for the scheduler.
_REPR_PATIENCE_S = 1.0


class Queries(Lifecycle, Coordinating):
    @property
    def dashboard_link(self) -> str | None:
        """The address of the dashboard with its token, or None if the scheduler serves none."""
        return getattr(self.cluster, "dashboard_link", None) or self._connection.dashboard_link

    @property
    def scheduler(self) -> rpc:
        """The scheduler, as this client sees it."""
        from whimbrel._rpc import rpc

        return rpc._of(cast("Client", self))

    def why(self, future: Future[Any] | Key, *, asynchronous: bool | None = None) -> Any:
        """A sentence on what the task of this future or key waits for, or how it ended."""

        def steps() -> Steps[str]:
            if not isinstance(future, Future):
                return (yield from just(self._connection.why(future)))
            # The scheduler has forgotten a cancelled task, and never heard of one that would not pickle.
            if future.status in ("cancelled", "error") and not (yield self._connection.tasks([future.key])):
                error = future._exception()
                return (
                    str(error)
                    if future.cancelled()
                    else f"{future.key} failed: {type(error).__name__}: {error}"
                )
            return (yield from just(self._connection.why(future.key)))

        return self._run(steps(), asynchronous)

    def nthreads(self, workers: Workers = None, *, asynchronous: bool | None = None) -> Any:
        """How many tasks each worker runs at once, by its address."""

        def steps() -> Steps[dict[str, int]]:
            return {info["address"]: info["slots"] for info in (yield from self._workers(workers))}

        return self._run(steps(), asynchronous)

    ncores = nthreads

    def who_has(self, futures: Any = None, *, asynchronous: bool | None = None) -> Any:
        """The addresses of the workers that hold each result, by key: for ``futures``, or for all."""
        keys = None if futures is None else [future.key for future in futures_of(futures)]
        return self._run(self._who_has(keys), asynchronous)

    def has_what(self, workers: Workers = None, *, asynchronous: bool | None = None) -> Any:
        """The keys of the results that each worker holds, by its address."""
        return self._run(self._keys_by_worker(workers, "memory"), asynchronous)

    def processing(self, workers: Workers = None) -> Any:
        """The keys of the tasks that each worker has been given and not finished, by its address."""
        return self._run(self._keys_by_worker(workers, "processing"))

    def nbytes(
        self, keys: Iterable[Key] | None = None, summary: bool = True, *, asynchronous: bool | None = None
    ) -> Any:
        """The bytes of each result by key, or with ``summary``, their totals by the keys' names."""
        wanted = None if keys is None else [key.key if isinstance(key, Future) else key for key in keys]

        def steps() -> Steps[dict[Key, int]]:
            sizes: dict[Key, int] = {}
            for task in (yield self._connection.tasks(wanted)):
                if task["size_bytes"] is not None:
                    name = _name_of(task) if summary else task["key"]
                    sizes[name] = sizes.get(name, 0) + task["size_bytes"]
            return sizes

        return self._run(steps(), asynchronous)

    def scheduler_info(self, n_workers: int = -1) -> dict[str, Any]:
        """The scheduler's address and totals, and under "workers", the first ``n_workers`` or all.

        It is never awaited, also with an asynchronous client.
        """
        info: dict[str, Any] = self._run(self._reported_identity(n_workers), False)
        return info

    def __repr__(self) -> str:
        name = type(self).__name__
        if self.status != "running":
            return f"<{name}: No scheduler connected>"
        with contextlib.suppress(Exception):
            info = run_blocking(self._identity(0), _REPR_PATIENCE_S)
            totals = f"processes={info['n_workers']} threads={info['total_threads']}"
            return f"<{name}: {self._address!r} {totals}, memory={info['total_memory'] / 2**30:.2f} GiB>"
        return f"<{name}: scheduler={self._address!r}>"

    def _repr_html_(self) -> str | None:
        from whimbrel._html import cluster_view

        # With None, a notebook shows the plain `repr`.
        with contextlib.suppress(Exception):
            info = run_blocking(self._identity(-1), _REPR_PATIENCE_S)
            return cluster_view(type(self).__name__, info, self._connection.dashboard_link)
        return None

    def _workers(self, workers: Workers = None) -> Steps[list[_WorkerInfo]]:
        """Those that have one of these addresses, names or hosts; for None, all."""
        infos: list[_WorkerInfo] = yield self._connection.workers(0)
        names = set(worker_names(workers))
        return infos if workers is None else [info for info in infos if names & aliases(info)]

    def _who_has(self, keys: list[Key] | None) -> Steps[dict[Key, tuple[str, ...]]]:
        holders: dict[Key, tuple[str, ...]] = dict.fromkeys(keys or (), ())
        for task in (yield self._connection.tasks(keys)):
            holders[task["key"]] = tuple(task["workers"]) if task["status"] == "memory" else ()
        return holders

    def _keys_by_worker(self, workers: Workers, status: str) -> Steps[dict[str, tuple[Key, ...]]]:
        keys: dict[str, list[Key]] = {info["address"]: [] for info in (yield from self._workers(workers))}
        for task in (yield self._connection.tasks(None)):
            for address in task["workers"]:
                if task["status"] == status and address in keys:
                    keys[address].append(task["key"])
        return {address: tuple(found) for address, found in keys.items()}

    def _reported_identity(self, n_workers: int) -> Steps[dict[str, Any]]:
        """With what workers report for their ``metrics`` and ``startup_information``."""
        info = yield from self._identity(n_workers)
        workers = {report_name(address): worker for address, worker in info["workers"].items()}
        if not workers:
            return info
        for [name], payload, _ in (yield from ask(self, "read", "metadata", [[name] for name in workers])):
            facts, metrics = _core.loads(payload)
            workers[name].update(facts, metrics=metrics | workers[name]["metrics"])
        return info

    def _identity(self, n_workers: int) -> Steps[dict[str, Any]]:
        workers = yield from self._workers()
        shown = workers if n_workers < 0 else workers[:n_workers]
        return {
            "type": "Scheduler",
            "id": f"Scheduler-{self._connection.cluster_id}",
            "address": self._address,
            "services": _services(self._connection.dashboard_link),
            "n_workers": len(workers),
            "total_threads": sum(info["slots"] for info in workers),
            "total_memory": sum(info["memory_limit_bytes"] or 0 for info in workers),
            "workers": {info["address"]: describe_worker(info) for info in shown},
        }


def report_name(address: str) -> str:
    """The name in the scheduler's metadata under which that worker reports."""
    return spell(("whimbrel-worker", address))


def aliases(info: _WorkerInfo) -> set[str]:
    """All that a user may call the worker."""
    return {
        info["address"],
        info["address"].rpartition("://")[2],
        _host(info),
        info["name"],
        info["hostname"],
    }


def describe_worker(info: _WorkerInfo) -> dict[str, Any]:
    """In the shape that Dask gives."""
    return {
        "type": "Worker",
        "id": info["name"],
        "name": info["name"],
        "host": _host(info),
        "pid": info["pid"],
        "status": info["status"],
        "nthreads": info["slots"],
        "memory_limit": info["memory_limit_bytes"] or 0,
        "resources": dict(info["resources"]),
        "local_directory": info["local_directory"],
        "last_seen": time.time() - info["silent_for"],
        "services": {},
        "nanny": None,
        "metrics": {
            "cpu": info["cpu_percent"],
            "memory": info["stored_bytes"] + info["executor_bytes"],
            "managed_bytes": info["replica_bytes"],
            "spilled_bytes": {"memory": info["spilled_bytes"], "disk": info["spilled_bytes"]},
            "total_spilled_bytes": info["total_spilled_bytes"],
            "task_counts": {"processing": info["attempts"], "memory": info["replicas"]},
            "finished": info["finished"],
            "executor_pid": info["executor_pid"],
        },
    }


def _host(info: _WorkerInfo) -> str:
    scheme, _, place = info["address"].partition("://")
    return place.rpartition(":")[0].strip("[]") if scheme not in ("unix", "inproc") else info["hostname"]


def _services(dashboard_link: str | None) -> dict[str, int]:
    if dashboard_link is None:
        return {}
    from urllib.parse import urlsplit

    return {"dashboard": urlsplit(dashboard_link).port or 80}


def _name_of(task: _TaskInfo) -> str:
    """The key without what tells it from its siblings: a position, or a hash at the end."""
    key = task["key"]
    while isinstance(key, tuple) and key:
        key = key[0]
    words = str(key).split("-")
    while len(words) > 1 and (
        words[-1].isdigit() or (len(words[-1]) >= 8 and not words[-1].strip("0123456789abcdef"))
    ):
        words.pop()
    return "-".join(words)

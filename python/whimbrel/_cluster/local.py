"""A whole cluster on this machine, which ends with the process that started it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from whimbrel import _core
from whimbrel._cluster.arguments import WARNING, chosen_host, count, refuse, shape, show_logs
from whimbrel._cluster.base import Cluster, GroupShape
from whimbrel._cluster.plan import WorkerPlan
from whimbrel._cluster.scheduler import DEFAULT_DASHBOARD, Scheduler
from whimbrel._cluster.worker import Nanny, Worker
from whimbrel._compat.unsupported import UnsupportedLocalCluster
from whimbrel._options import seconds, whole_number
from whimbrel._security import as_security
from whimbrel._steps import Steps, run_async, run_blocking


class LocalCluster(Cluster[_core.ClusterHandle], UnsupportedLocalCluster):  # type: ignore[misc]
    """A scheduler and workers on this machine, with the arguments and defaults of Dask's.

    The scheduler and the worker daemons run on native threads of this process. Each worker runs its
    tasks in a process of its own, or with ``processes=False`` on threads of this one.

    ``n_workers`` and ``threads_per_worker`` default to a split of the CPUs that this process may use,
    and ``memory_limit``, which is for each worker, to an equal share of its memory. Other keywords, such
    as ``resources``, ``env`` and ``preload``, go to each worker, and ``scheduler_kwargs`` to the
    ``Scheduler``. The dashboard is on loopback unless its address names a host. If the default port is
    taken, it takes a free one. ``scheduler_info`` is always fresh, whatever ``scheduler_sync_interval`` is.

    With ``asynchronous=True``, awaiting the cluster starts it, and its methods return awaitables.
    """

    def __init__(
        self,
        name: str | None = None,
        n_workers: int | None = None,
        threads_per_worker: int | None = None,
        processes: bool | None = None,
        loop: Any = None,
        start: Any = None,
        host: str | None = None,
        ip: str | None = None,
        scheduler_port: int = 0,
        silence_logs: int | bool = WARNING,
        dashboard_address: str | int | None = DEFAULT_DASHBOARD,
        worker_dashboard_address: str | None = None,
        services: Any = None,
        worker_services: Any = None,
        service_kwargs: Any = None,
        asynchronous: bool = False,
        security: Any = None,
        protocol: str | None = None,
        blocked_handlers: Any = None,
        interface: str | None = None,
        worker_class: Any = None,
        scheduler_kwargs: dict[str, Any] | None = None,
        scheduler_sync_interval: float = 1,
        **worker_kwargs: Any,
    ) -> None:
        if processes is None:
            processes = worker_class is not Worker
        unsupported = {
            "start": start,
            "worker_dashboard_address": worker_dashboard_address,
            "blocked_handlers": blocked_handlers,
            "worker_class": None if worker_class is (Nanny if processes else Worker) else worker_class,
        }
        refuse("LocalCluster", unsupported)
        seconds(scheduler_sync_interval, "scheduler_sync_interval")
        self._use_loop(loop)
        n_workers = count(n_workers, "n_workers")
        threads_per_worker = count(threads_per_worker, "threads_per_worker")
        self.name = name or os.urandom(4).hex()
        self.asynchronous = asynchronous
        self.processes = processes

        host = chosen_host(ip or host, interface)
        self.security = as_security(security)
        if (
            not (protocol or self.processes or scheduler_port or self.security.require_encryption)
            and host is None
        ):
            protocol = "inproc"
        place = {"host": host, "port": scheduler_port, "protocol": protocol, "security": self.security}
        served = {
            "dashboard_address": dashboard_address,
            "services": services,
            "service_kwargs": service_kwargs,
        }
        scheduler_kwargs = {**place, **served, **(scheduler_kwargs or {})}
        self._scheduler = Scheduler(**scheduler_kwargs)

        self._size, threads = shape(_core.available_slots(), self.processes, n_workers, threads_per_worker)
        if self._size:
            worker_kwargs.setdefault("memory_limit", _core.available_memory_bytes() // self._size)
        self._options = {"nthreads": threads, "services": worker_services, **worker_kwargs}
        self._plan = WorkerPlan("LocalCluster", processes=processes, security=self.security, **self._options)

        show_logs(silence_logs)
        if not asynchronous:
            run_blocking(self._starting_steps())

    def _launch(self) -> _core.Operation[_core.ClusterHandle]:
        # The scheduler's plugins are to hear of every worker.
        first = self._size if self._scheduler._extras is None else 0
        return self._scheduler._plan.start_cluster(self._plan.core, first, self._size)

    def _equip(self) -> Steps[None]:
        if self._scheduler._extras is not None:
            yield from self.scheduler._equip()
            yield self._handle.scale(self._size)
        yield from self._plan.check_extras(self._handle.workers())

    def new_worker_spec(self) -> dict[int, dict[str, Any]]:
        """A number that no worker has, with the class and options of one more, as for ``SpecCluster``."""
        spec = {
            "cls": Nanny if self.processes else Worker,
            "options": {**self._options, "security": self.security},
        }
        return {max(self.workers, default=-1) + 1: spec}

    @property
    def scheduler(self) -> Scheduler:
        self._scheduler._started = self._handle.scheduler
        return self._scheduler

    @property
    def scheduler_address(self) -> str:
        return self.scheduler.address

    @property
    def _local_address(self) -> str:
        return self.scheduler._local_address

    @property
    def dashboard_link(self) -> str:
        """The dashboard's address with its token, or ``""`` if there is none."""
        return self.scheduler.dashboard_link

    @property
    def workers(self) -> dict[int, Worker]:
        """The workers that run now, numbered in the order of their start."""
        handles = [] if self._started is None else self._started.workers()
        return {int(handle.name): Worker._of(handle) for handle in handles}

    def scale(self, n: int = 0, memory: str | int | None = None, cores: int | None = None) -> Any:
        """Starts or ends workers until there are ``n``, or enough for that ``memory`` and ``cores``.

        The newest end first, after handing over their results. It returns when that is done. An
        asynchronous cluster returns an awaitable, and scales whether or not that is awaited.
        """
        n = self._groups_for(n, memory, cores)
        self._hold_size()
        return self._finish(self._handle.scale(n))

    def _group_shape(self) -> GroupShape:
        return GroupShape(1, self._plan.core.slots, self._plan.core.memory_limit_bytes)

    def _resize(self, sizing: _core.Sizing | None) -> None:
        self._handle.adapt(sizing, self._plan.core.slots)

    def _hold_size(self) -> None:
        self._resize(None)
        self._adaptive = None

    scale_up = scale

    def scale_down(self, workers: Iterable[int | str]) -> Any:
        """Ends the workers of these numbers or addresses, after they have handed over their results."""
        known: dict[int | str, Worker] = {}
        for number, worker in self.workers.items():
            known[number] = known[worker.address] = worker
        names = list(workers)
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"the cluster has no worker {unknown}\nhint: cluster.workers lists them")

        def steps() -> Steps[None]:
            for worker in dict.fromkeys(known[name] for name in names):
                yield worker._handle.leave()
                yield worker._handle.closed()

        return run_async(steps()) if self.asynchronous else run_blocking(steps())

    @property
    def observed(self) -> set[int]:
        """The numbers of the workers. Scaling returns when it is done, so none is only planned."""
        return set(self.workers)

    plan = requested = observed

    def wait_for_workers(self, n_workers: int, timeout: float | str | None = None) -> Any:
        """Waits until the scheduler has that many workers, or raises ``TimeoutError``."""
        n_workers = whole_number(n_workers, "n_workers", 1)
        return self._finish(self._handle.scheduler.wait_for_workers(n_workers), timeout)

    def __repr__(self) -> str:
        if self._started is None or self._is_closed:
            return f"LocalCluster({self.name}, {'closed' if self._is_closed else 'not started'})"
        workers = len(self.workers)
        size = f"workers={workers}, threads={workers * self._plan.core.slots}"
        return f"LocalCluster({self.name}, {self.scheduler_address!r}, {size})"

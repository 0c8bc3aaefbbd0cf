"""A worker in the calling process."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from whimbrel import _core
from whimbrel._cluster.arguments import chosen_host, listen_address, show_logs
from whimbrel._cluster.plan import WorkerPlan
from whimbrel._cluster.records import TaskState
from whimbrel._cluster.service import Service, close_all
from whimbrel._compat.settings import SCHEDULER_ADDRESS, Settings
from whimbrel._options import Duration, seconds
from whimbrel._security import as_security, with_scheme
from whimbrel._steps import Steps

if TYPE_CHECKING:
    import asyncio
    from types import ModuleType

_taken_pools: weakref.WeakSet[Any] = weakref.WeakSet()


def _take_pool(executor: Any, nthreads: int | None) -> tuple[Any, int]:
    """The pool whose threads are to be a worker's slots, and how many of them."""
    from concurrent.futures import ThreadPoolExecutor

    pool = executor["default"] if isinstance(executor, dict) and list(executor) == ["default"] else executor
    if not isinstance(pool, ThreadPoolExecutor):
        raise NotImplementedError(f"executor={executor!r} is not supported: give one ThreadPoolExecutor")
    if pool in _taken_pools:
        raise ValueError("that executor has been given to another worker, whose slots are its threads")
    _taken_pools.add(pool)
    # Python waits for a pool's threads before it runs the exit handlers that would end their slots.
    threading._register_atexit(close_all)  # type: ignore[attr-defined]
    return pool, min(nthreads or pool._max_workers, pool._max_workers)


def _listening(protocol: str | None, host: str | None, port: int | str | None) -> dict[str, Any]:
    """What is left open follows the worker's link to its scheduler."""
    address = listen_address(protocol, host, port)
    scheme, _, place = address.partition("://")
    if scheme in ("unix", "inproc"):
        return {"listen_address": address, "place": (None, None, None)}
    name, _, number = place.rpartition(":")
    if not number.isdigit() or int(number) > 65535:
        raise ValueError(f"the port of {address} is not a number from 0 to 65535")
    asked_scheme = scheme if protocol or "://" in (host or "") else None
    asked_host = None if host is None else name.strip("[]") or "0.0.0.0"
    return {"listen_address": None, "place": (asked_scheme, asked_host, int(number) or None)}


class Data(Mapping[Hashable, Any]):
    """The results that a worker holds now, by key. Reading one gives a copy."""

    def __init__(self, worker: _core.WorkerHandle) -> None:
        self._worker = worker

    def _ids(self) -> dict[Hashable, int]:
        stored = set(self._worker.stored())
        tasks = self._worker.tasks().wait() if stored else []
        return {task["key"]: task["_id"] for task in tasks if task["_id"] in stored}

    def __getitem__(self, key: Hashable) -> Any:
        found = self._worker.get(self._ids()[key]).wait()
        if found is None:
            raise KeyError(key)
        return found[0]

    def __contains__(self, key: object) -> bool:
        return key in self._ids()

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._ids())

    def __len__(self) -> int:
        return len(self._worker.stored())

    def __repr__(self) -> str:
        return f"<Data of {self._worker.address}: {len(self)} results>"


class Worker(Service[_core.WorkerHandle]):
    """A worker whose tasks run on threads of this process: ``async with Worker(s.address) as w``.

    ``preload``, ``plugins``, ``extensions`` and ``services`` are set up before its first task. After
    ``lifetime``, give or take ``lifetime_stagger``, it hands over its results and ends, or with
    ``lifetime_restart`` joins anew. ``Client.scheduler_info`` shows what the functions in
    ``startup_information`` return, and those in ``metrics`` as of the last ``heartbeat_interval``.
    """

    _has_process = False
    _expiry: asyncio.Future[None] | None = None

    def __init__(
        self,
        scheduler_ip: str | None = None,
        scheduler_port: int | None = None,
        *,
        scheduler_file: str | os.PathLike[str] | None = None,
        nthreads: int | None = None,
        local_directory: str | os.PathLike[str] | None = None,
        services: Mapping[Any, Any] | None = None,
        name: object = None,
        executor: Any = None,
        resources: Mapping[str, float] | None = None,
        silence_logs: int | bool | None = None,
        death_timeout: Duration | None = None,
        preload: Any = None,
        preload_argv: Any = None,
        security: Any = None,
        contact_address: str | None = None,
        heartbeat_interval: Duration = "1s",
        extensions: Mapping[str, Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
        startup_information: Mapping[str, Any] | None = None,
        interface: str | None = None,
        host: str | None = None,
        port: int | str | None = None,
        protocol: str | None = None,
        plugins: Iterable[Any] = (),
        profile_cycle_interval: Duration | None = None,
        lifetime: Duration | None = None,
        lifetime_stagger: Duration | None = None,
        lifetime_restart: bool | None = None,
        memory_limit: str | float | None = "auto",
        **kwargs: Any,
    ) -> None:
        self.security = as_security(security)
        if scheduler_ip is not None:
            scheduler_ip = with_scheme(scheduler_ip, self.security)
        if scheduler_port is not None:
            scheduler_ip = listen_address(None, scheduler_ip, scheduler_port)
        if scheduler_ip is None and scheduler_file is None:
            scheduler_ip = os.environ.get("WHIMBREL_SCHEDULER") or Settings().get(SCHEDULER_ADDRESS)
        if (scheduler_ip is None) == (scheduler_file is None):
            raise ValueError("a Worker needs either its scheduler's address or a scheduler_file")
        pool = None
        if executor is not None and self._has_process:
            raise NotImplementedError("a Nanny takes no executor, since threads cannot go to its process")
        if executor is not None:
            pool, nthreads = _take_pool(executor, nthreads)
        self._plan = WorkerPlan(
            type(self).__name__,
            processes=self._has_process,
            security=self.security,
            nthreads=nthreads,
            memory_limit=memory_limit,
            resources=resources,
            local_directory=local_directory,
            death_timeout=death_timeout,
            preload=preload,
            preload_argv=preload_argv,
            plugins=plugins,
            services=services,
            extensions=extensions,
            metrics=metrics,
            startup_information=startup_information,
            heartbeat_interval=heartbeat_interval,
            profile_cycle_interval=profile_cycle_interval,
            _pool=pool,
            **kwargs,
        )
        self._lifetime_s = seconds(lifetime, "lifetime")
        self._stagger_s = seconds(lifetime_stagger, "lifetime_stagger") or 0.0
        self._restarts = bool(lifetime_restart)
        if self._restarts and pool is not None:
            raise ValueError("lifetime_restart cannot use an executor again, as it ends with its worker")
        show_logs(silence_logs)
        self._joining: dict[str, Any] = {
            "scheduler": scheduler_ip,
            "scheduler_file": scheduler_file,
            "name": None if name is None else str(name),
            **_listening(protocol, chosen_host(host, interface), port),
            "contact_address": contact_address,
        }

    @classmethod
    def _of(cls, handle: _core.WorkerHandle) -> Worker:
        """A view of a worker that a cluster owns."""
        worker = cls.__new__(cls)
        worker._started = handle
        return worker

    def _launch(self) -> _core.Operation[_core.WorkerHandle]:
        return self._plan.core.start(**self._joining)

    def _equip(self) -> Steps[None]:
        return self._plan.check_extras([self._handle])

    async def _start(self) -> None:
        import asyncio

        await super()._start()
        if self._lifetime_s is not None:
            self._expiry = asyncio.ensure_future(self._expire(self._lifetime_s))

    async def _expire(self, lifetime_s: float) -> None:
        import asyncio
        import random

        while not self._is_closed:
            stagger_s = random.Random().uniform(-self._stagger_s, self._stagger_s)
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(self._handle.closed(), lifetime_s + stagger_s)
            await self._handle.leave()
            await (Service._start(self) if self._restarts else self._close())

    async def finished(self) -> None:
        import asyncio

        await (super().finished() if self._expiry is None else asyncio.shield(self._expiry))

    @property
    def address(self) -> str:
        return self._handle.address

    @property
    def worker_address(self) -> str:
        return self.address

    @property
    def name(self) -> str:
        return self._handle.name

    @property
    def nthreads(self) -> int:
        return self._handle.slots

    @property
    def memory_limit(self) -> int | None:
        return self._handle.memory_limit_bytes

    @property
    def local_directory(self) -> str:
        return self._handle.local_directory

    @property
    def data(self) -> Data:
        return Data(self._handle)

    @property
    def tasks(self) -> dict[Hashable, TaskState]:
        """The tasks that it was given to run or whose results it holds, by key."""
        tasks = self._handle.tasks().wait()
        return {task["key"]: TaskState(**task) for task in tasks if self.address in task["workers"]}

    async def close(self) -> None:
        """Ends it now. Its results are computed again where they are needed."""
        await self._close()

    async def close_gracefully(self) -> None:
        """Hands its results to other workers, then ends it."""
        await self._handle.leave()
        await self._close()

    def __repr__(self) -> str:
        state = "closed" if self._is_closed else "not started" if self._started is None else self.address
        return f"<{type(self).__name__} {state}>"


class Nanny(Worker):
    """A ``Worker`` whose tasks run in a process of their own, which is replaced if it dies.

    That process gets the variables ``env`` and Dask's settings ``config``. ``preload_nanny`` is set up in
    this one, with the nanny. It listens on ``worker_port``, or at ``listen_address``, and has no port beside.
    """

    _has_process = True

    def __init__(
        self,
        scheduler_ip: str | None = None,
        scheduler_port: int | None = None,
        scheduler_file: str | os.PathLike[str] | None = None,
        worker_port: int | str | None = 0,
        *,
        quiet: bool = False,
        preload_nanny: Any = None,
        preload_nanny_argv: Any = None,
        listen_address: str | None = None,
        worker_class: type[Worker] | None = None,
        env: Mapping[str, object] | None = None,
        config: Mapping[str, Any] | None = None,
        **worker_kwargs: Any,
    ) -> None:
        from whimbrel._executor.preloads import Preloads

        if worker_class not in (None, Worker):
            raise NotImplementedError("a Nanny runs no worker_class but Worker\nhint: use preload or plugins")
        for name, value in ("port", worker_port), ("host", listen_address):
            if value and worker_kwargs.setdefault(name, value) != value:
                raise ValueError(f"a Nanny has one address, so {name}= cannot stand beside {value!r}")
        super().__init__(
            scheduler_ip,
            scheduler_port,
            scheduler_file=scheduler_file,
            env=env,
            config=config,
            **worker_kwargs,
        )
        self.quiet = quiet
        self._preloads = Preloads(preload_nanny, preload_nanny_argv)
        self._preloaded: list[ModuleType] = []

    async def _start(self) -> None:
        await _await_each(self._preloads.set_up(self, self._preloaded))
        await super()._start()

    async def _close(self) -> None:
        from whimbrel._executor.preloads import tear_down

        try:
            await _await_each(tear_down(self, self._preloaded))
        finally:
            await super()._close()


async def _await_each(outcomes: Iterable[Any]) -> None:
    for outcome in outcomes:
        if hasattr(outcome, "__await__"):
            await outcome

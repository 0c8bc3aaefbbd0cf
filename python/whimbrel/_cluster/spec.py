"""``SpecCluster``: a scheduler and workers of any classes, started from descriptions of them."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import itertools
import logging
import os
import pkgutil
from collections.abc import Coroutine, Generator, Hashable, Iterable, Mapping
from typing import Any, Self

import whimbrel
from whimbrel import _core, _interruptible
from whimbrel._cluster import service
from whimbrel._cluster.arguments import show_logs
from whimbrel._cluster.base import Cluster, GroupShape
from whimbrel._options import Duration, seconds, size_bytes
from whimbrel._rpc import rpc
from whimbrel._security import as_security
from whimbrel._steps import run_blocking

Spec = Mapping[str, Any]


class SpecCluster(Cluster[Any]):
    """Starts ``scheduler`` and each of ``workers``, and more like ``worker`` when it is scaled.

    A spec is ``{"cls": class or its dotted name, "options": keywords}``. A worker's class is called with
    the scheduler's address and its ``name``. Awaiting an instance starts it, and ``close`` is awaited to
    end it. A spec that makes several workers lists the endings of their names under ``"group"``.

    >>> with SpecCluster(worker={"cls": Nanny}, scheduler={"cls": Scheduler}) as cluster:
    ...     cluster.scale(1)
    ...     list(cluster.workers)
    [0]
    """

    def __init__(
        self,
        workers: Mapping[Any, Spec] | None = None,
        scheduler: Spec | None = None,
        worker: Spec | None = None,
        asynchronous: bool = False,
        loop: Any = None,
        security: Any = None,
        silence_logs: int | bool = False,
        name: str | None = None,
        shutdown_on_close: bool = True,
        scheduler_sync_interval: float = 1,
        shutdown_scheduler: bool = True,
    ) -> None:
        seconds(scheduler_sync_interval, "scheduler_sync_interval")
        self.scheduler_spec = scheduler or {"cls": whimbrel.Scheduler, "options": {"dashboard": True}}
        self.worker_spec = dict(workers or {})
        self.new_spec = worker
        self.scheduler: Any = None
        self.workers: dict[Hashable, Any] = {}
        self.name = name or os.urandom(4).hex()
        self.asynchronous = asynchronous
        self.security = as_security(security)
        self.shutdown_on_close, self.shutdown_scheduler = shutdown_on_close, shutdown_scheduler
        self._specs_started: dict[Hashable, Spec] = {}
        self._next_number = 0
        self._turn = asyncio.Lock()
        self._watches: set[asyncio.Future[None]] = set()
        self._adapting: concurrent.futures.Future[None] | None = None
        self._use_loop(loop)
        show_logs(silence_logs or None)
        if not asynchronous:
            try:
                run_blocking(self._starting_steps())
            except BaseException:
                self.close()
                raise

    def _on_loop(self, work: Coroutine[Any, Any, Any]) -> Any:
        return _Pending(asyncio.run_coroutine_threadsafe(work, self.loop.asyncio_loop))

    def _launch(self) -> Any:
        return self._on_loop(self._open())

    async def _open(self) -> _Members:
        self.scheduler = _make(self.scheduler_spec)
        await self.scheduler
        self.scheduler_comm = rpc(
            self.scheduler_address, connection_args=self.security.get_connection_args("client")
        )
        return _Members(self)

    def _equip(self) -> Generator[Any, Any, None]:
        if not self.shutdown_on_close:
            service._running.discard(self)
        yield self._on_loop(self._correct())

    async def start(self) -> Self:
        """Starts it. Later, it waits until the workers are those of ``worker_spec``."""
        await super().start()
        await self._on_loop(self._correct())
        return self

    @property
    def scheduler_address(self) -> str:
        if self.scheduler is None:
            raise RuntimeError("this SpecCluster has not started: await it, or use 'async with'")
        return str(getattr(self.scheduler, "external_address", None) or self.scheduler.address)

    @property
    def dashboard_link(self) -> str:
        """The dashboard's address with its token, or ``""`` if there is none."""
        return self.scheduler_comm._client.dashboard_link or ""

    @property
    def plan(self) -> set[Hashable]:
        """The names in ``worker_spec``."""
        return set(self.worker_spec)

    @property
    def requested(self) -> set[Hashable]:
        """Those that have been started."""
        return set(self.workers)

    @property
    def observed(self) -> set[Hashable]:
        """Those of which the scheduler has a worker."""
        present = {info["name"] for info in self.scheduler_comm._client.scheduler_info()["workers"].values()}
        return {name for name in list(self.workers) if present.intersection(self._worker_names(name))}

    def new_worker_spec(self) -> dict[Hashable, Spec]:
        """The name and the spec of the next worker."""
        if self.new_spec is None:
            raise ValueError("this cluster cannot grow\nhint: give it a spec for new workers, as worker=")
        self._next_number = next(n for n in itertools.count(self._next_number) if n not in self.worker_spec)
        return {self._next_number: self.new_spec}

    def scale(self, n: int = 0, memory: str | int | None = None, cores: int | None = None) -> Any:
        """As ``LocalCluster.scale``. It also starts again those that have ended by themselves."""
        groups = self._groups_for(n, memory, cores)
        self._hold_size()
        return self._finish(self._on_loop(self._scale_to(groups)))

    scale_up = scale

    def scale_down(self, workers: Iterable[Hashable]) -> Any:
        """Ends the workers of these names, after they have handed over their results."""
        names = list(workers)
        if unknown := [name for name in names if name not in self.worker_spec]:
            raise ValueError(f"the cluster has no worker {unknown}\nhint: cluster.workers lists them")
        return self._finish(self._on_loop(self._drop(names)))

    def wait_for_workers(self, n_workers: int, timeout: Duration | None = None) -> Any:
        """Waits until the scheduler has that many workers, or raises ``TimeoutError``."""
        return self.sync(self.scheduler_comm._client.wait_for_workers, n_workers, timeout)

    def _group_shape(self) -> GroupShape:
        spec = self.new_spec or {}
        options, workers = spec.get("options", {}), len(spec.get("group", [""]))
        cores = options.get("nthreads", 0) * workers or options.get("cores")
        limit = options.get("memory_limit")
        is_size = limit not in (None, "auto") and not (isinstance(limit, int | float) and limit <= 1)
        return GroupShape(workers, cores, workers * size_bytes(limit, "memory_limit") if is_size else None)

    def _resize(self, sizing: _core.Sizing) -> None:
        self.new_worker_spec()
        self._hold_size()
        advisor = _core.Advisor(sizing, self._group_shape().cores or 0)
        self._adapting = asyncio.run_coroutine_threadsafe(self._adapt(advisor), self.loop.asyncio_loop)

    def _hold_size(self) -> None:
        if self._adapting is not None and not self.loop.asyncio_loop.is_closed():
            self._adapting.cancel()
        self._adapting = self._adaptive = None

    async def _adapt(self, advisor: _core.Advisor) -> None:
        while True:
            names = {str(name): name for name in self.workers}
            try:
                wanted, retired = await advisor.advise(self.scheduler_comm._client._connection, list(names))
            except ConnectionError:
                return
            try:
                if retired:
                    await asyncio.shield(self._drop([names[name] for name in retired]))
                elif wanted > len(self.workers):
                    await asyncio.shield(self._scale_to(wanted))
            except Exception:
                logging.getLogger("whimbrel.cluster").exception("the cluster could not change its size")

    async def _scale_to(self, groups: int) -> None:
        while len(self.worker_spec) > groups:
            unstarted = [name for name in self.worker_spec if name not in self.workers]
            del self.worker_spec[(unstarted or list(self.worker_spec))[-1]]
        while len(self.worker_spec) < groups:
            self.worker_spec.update(self.new_worker_spec())
        await self._correct()

    async def _drop(self, names: list[Hashable]) -> None:
        for name in names:
            self.worker_spec.pop(name, None)
        await self._correct()

    def _worker_names(self, name: Hashable) -> list[str]:
        spec = self._specs_started[name]
        own = spec.get("options", {}).get("name", name)
        return [f"{own}{ending}" for ending in spec.get("group", [""])]

    async def _correct(self) -> None:
        """Ends and starts workers until they are those of ``worker_spec``."""
        async with self._turn:
            if self._is_closed:
                raise RuntimeError("the cluster is closed")
            await self.scheduler_comm._client
            if spare := {
                name: worker for name, worker in self.workers.items() if name not in self.worker_spec
            }:
                names = [each for name in spare for each in self._worker_names(name)]
                await self.scheduler_comm.retire_workers(names=names)
                await self._end_workers(spare)
            missing = [name for name in self.worker_spec if name not in self.workers]
            await _all(self._start_worker(name, self.worker_spec[name]) for name in missing)

    async def _start_worker(self, name: Hashable, spec: Spec) -> None:
        address = getattr(self.scheduler, "contact_address", None) or self.scheduler.address
        worker = _make(spec, address, name=name)
        await worker
        self.workers[name], self._specs_started[name] = worker, spec
        if hasattr(worker, "finished"):
            self._watches.add(watch := asyncio.ensure_future(self._forget_at_its_end(name, worker)))
            watch.add_done_callback(self._watches.discard)

    async def _forget_at_its_end(self, name: Hashable, worker: Any) -> None:
        with contextlib.suppress(Exception):
            await worker.finished()
        if self.workers.get(name) is worker:
            await self._end_workers({name: worker})

    async def _end_workers(self, workers: Mapping[Hashable, Any]) -> None:
        for name in workers:
            self.workers.pop(name, None)
        await _all(worker.close() for worker in workers.values())

    async def _end(self) -> None:
        self._hold_size()
        async with self._turn:
            try:
                await self._end_workers(dict(self.workers))
            finally:
                await self.scheduler_comm.close_rpc()
                if self.shutdown_scheduler:
                    await self.scheduler.close()

    def __repr__(self) -> str:
        if self._started is None or self._is_closed:
            return f"SpecCluster({self.name}, {'closed' if self._is_closed else 'not started'})"
        return f"SpecCluster({self.name}, {self.scheduler_address!r}, workers={len(self.workers)})"


class _Pending:
    """Work on the cluster's loop, which is waited for as an operation is. Giving up does not stop it."""

    def __init__(self, future: concurrent.futures.Future[Any]) -> None:
        self._future = future

    def wait(self, timeout: float | None = None) -> Any:
        return _interruptible.result(self._future, timeout)

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.shield(asyncio.wrap_future(self._future)).__await__()


class _Members:
    """The handle that ``Service`` closes."""

    def __init__(self, cluster: SpecCluster) -> None:
        self._cluster = cluster
        self._ending: Any = None

    def close(self) -> Any:
        # At exit, the loop of an asynchronous cluster has ended.
        loop = self._cluster._loop
        if self._ending is None and loop is not None and loop.asyncio_loop.is_running():
            self._ending = self._cluster._on_loop(self._cluster._end())
        return self._ending

    def closed(self) -> Any:
        return self._cluster._on_loop(self._cluster.scheduler.finished())


def _make(spec: Spec, *args: object, **defaults: object) -> Any:
    cls = spec["cls"]
    if isinstance(cls, str):
        package, _, name = cls.removeprefix("dask.").partition(".")
        is_dasks = package == "distributed"
        cls = getattr(whimbrel, name.rpartition(".")[2]) if is_dasks else pkgutil.resolve_name(cls)
    return cls(*args, **{**defaults, **spec.get("options", {})})


async def _all(calls: Iterable[Any]) -> None:
    """Lets each end before the first error is raised."""
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome

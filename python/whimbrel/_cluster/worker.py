"""A worker in the calling process."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from whimbrel import _core
from whimbrel._cluster.arguments import count, listen_address, refuse
from whimbrel._cluster.records import TaskState
from whimbrel._cluster.service import Service
from whimbrel._compat.settings import RESOURCES, SCHEDULER_ADDRESS, TEMPORARY_DIRECTORY, Settings
from whimbrel._options import seconds
from whimbrel._security import Security, as_security, credentials, with_scheme


def plan_worker(
    owner: str,
    *,
    processes: bool,
    security: Security,
    nthreads: int | None = None,
    memory_limit: str | float | None = "auto",
    resources: Mapping[str, float] | None = None,
    local_directory: str | os.PathLike[str] | None = None,
    death_timeout: str | float | None = None,
    env: Mapping[str, object] | None = None,
    **unsupported: Any,
) -> _core.WorkerPlan:
    """Checks the arguments that a ``Worker`` and the workers of a ``LocalCluster`` share."""
    refuse(owner, unsupported)
    if env and not processes:
        raise ValueError("env needs processes=True: threads share this process's environment")
    settings = Settings()
    settings.refuse_unsupported("worker", "nanny")
    resources = settings.get(RESOURCES, resources)
    if processes:
        env = {**settings.executor_environment(), **(env or {})}
    return _core.WorkerPlan(
        processes=processes,
        credentials=credentials(security, "worker"),
        slots=count(nthreads, "nthreads") or _core.available_slots(),
        memory_limit=str(memory_limit or 0),
        resources=[(name, float(amount)) for name, amount in (resources or {}).items()],
        local_directory=settings.get(TEMPORARY_DIRECTORY, local_directory),
        death_timeout_s=seconds(death_timeout, "death_timeout"),
        environment=[(name, str(value)) for name, value in (env or {}).items()],
    )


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
    """A worker whose tasks run on threads of this process: ``async with Worker(s.address) as w``."""

    _has_process = False

    def __init__(
        self,
        scheduler_ip: str | None = None,
        scheduler_port: int | None = None,
        *,
        scheduler_file: str | os.PathLike[str] | None = None,
        nthreads: int | None = None,
        name: object = None,
        host: str | None = None,
        port: int | str | None = None,
        protocol: str | None = None,
        security: Any = None,
        contact_address: str | None = None,
        memory_limit: str | float | None = "auto",
        resources: Mapping[str, float] | None = None,
        local_directory: str | os.PathLike[str] | None = None,
        death_timeout: str | float | None = None,
        env: Mapping[str, object] | None = None,
        **unsupported: Any,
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
        self._plan = plan_worker(
            type(self).__name__,
            processes=self._has_process,
            security=self.security,
            nthreads=nthreads,
            memory_limit=memory_limit,
            resources=resources,
            local_directory=local_directory,
            death_timeout=death_timeout,
            env=env,
            **unsupported,
        )
        self._joining: dict[str, Any] = {
            "scheduler": scheduler_ip,
            "scheduler_file": scheduler_file,
            "name": None if name is None else str(name),
            **_listening(protocol, host, port),
            "contact_address": contact_address,
        }

    @classmethod
    def _of(cls, handle: _core.WorkerHandle) -> Worker:
        """A view of a worker that a cluster owns."""
        worker = cls.__new__(cls)
        worker._started = handle
        return worker

    def _launch(self) -> _core.Operation[_core.WorkerHandle]:
        return self._plan.start(**self._joining)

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
    """A ``Worker`` whose tasks run in a process of their own, which is replaced if it dies."""

    _has_process = True

"""What user code sees of the worker that runs it."""

from __future__ import annotations

import threading

from whimbrel import _core

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from collections.abc import Collection, Hashable
    from typing import Any

    from whimbrel._client import Client
    from whimbrel._executor.threads import Executor
    from whimbrel._plugins import WorkerPlugin

_thread = threading.local()
_process_worker: TaskWorker | None = None


class SchedulerContact:
    """The scheduler that a worker belongs to."""

    def __init__(self, address: str) -> None:
        self.address = address

    def __repr__(self) -> str:
        return f"<Scheduler {self.address}>"


class WorkerState:
    """What Dask keeps under ``worker.state``, as far as an executor knows it."""

    def __init__(self, worker: TaskWorker) -> None:
        self._worker = worker
        self.address = worker.address
        self.nthreads = worker.nthreads
        self.total_resources = worker.total_resources

    @property
    def actors(self) -> dict[Hashable, object]:
        return self._worker.actors


class TaskWorker:
    """A worker, as its tasks see it. Attributes that they set on it last as long as the executor."""

    def __init__(self, executor: Executor) -> None:
        identity = executor.link.identity()
        self._executor = executor
        self.id: str = f"Worker-{identity['id']}"
        self.name: str = identity["name"]
        self.address: str = identity["address"]
        self.scheduler = SchedulerContact(identity["scheduler"])
        self.nthreads: int = identity["slots"]
        self.memory_limit: int | None = identity["memory_limit_bytes"]
        self.total_resources: dict[str, float] = dict(identity["resources"])
        self.local_directory: str = identity["local_directory"]
        self.plugins: dict[str, WorkerPlugin] = {}
        self.state = WorkerState(self)

    @property
    def contact_address(self) -> str:
        return self.address

    @property
    def ip(self) -> str:
        """The host in its address."""
        return host_of(self.address)

    @property
    def client(self) -> Client:
        """The client that its tasks share."""
        return self._executor.client()

    @property
    def loop(self) -> AbstractEventLoop:
        """The asyncio loop of its async tasks, actor methods and plugins."""
        return self._executor.loop.asyncio_loop

    @property
    def actors(self) -> dict[Hashable, object]:
        """The actors that live here now, by key."""
        return {} if self._executor.stage is None else self._executor.stage.instances()

    def log_event(self, topic: str | Collection[str], msg: object) -> None:
        """Records an event for ``Client.get_events``. A dictionary gains the worker's address."""
        self._executor.log_event(topic, {**msg, "worker": self.address} if isinstance(msg, dict) else msg)

    @property
    def worker_address(self) -> str:
        return self.address

    def get_current_task(self) -> Hashable:
        """The key of the task that this thread runs."""
        text, is_literal = _core.current_task_key()
        if not is_literal:
            return text
        import ast

        key: Hashable = ast.literal_eval(text)
        return key

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a worker cannot leave its executor\nhint: return its .address or .name")

    def __repr__(self) -> str:
        return f"<Worker {self.address!r}, name: {self.name}, threads: {self.nthreads}>"


def host_of(address: str) -> str:
    scheme, _, place = address.partition("://")
    return "127.0.0.1" if scheme in ("unix", "inproc") else place.rpartition(":")[0].strip("[]")


def bind_thread(worker: TaskWorker) -> None:
    _thread.worker = worker


def bind_process(worker: TaskWorker) -> None:
    global _process_worker
    _process_worker = worker


def get_worker() -> TaskWorker:
    """The worker that runs the calling task. Anywhere else it raises ValueError."""
    worker: TaskWorker | None = getattr(_thread, "worker", _process_worker)
    if worker is None:
        raise ValueError("No worker found")
    return worker


def secede() -> None:
    """Gives up the calling task's slot, so that other tasks run while it waits for something."""
    _core.secede(get_worker()._executor.add_slot_thread)


def rejoin() -> None:
    """Takes a slot again after `secede`, waiting until one is free."""
    _core.rejoin()

"""What schedulers and workers show of their state: snapshots, taken when asked for."""

from __future__ import annotations

from collections.abc import Hashable
from types import SimpleNamespace


class TaskState(SimpleNamespace):
    """A task as the scheduler sees it. ``state`` is in Dask's words."""

    key: Hashable
    state: str
    function: str
    dependencies: list[Hashable]
    workers: list[str]
    """The address of the worker that runs it, or those of the workers that hold its result."""
    nbytes: int | None
    error: str | None
    _id: int


class WorkerState(SimpleNamespace):
    """A worker as the scheduler sees it."""

    address: str
    name: str
    status: str
    nthreads: int
    memory_limit: int | None
    resources: dict[str, float]
    local_directory: str
    nbytes: int

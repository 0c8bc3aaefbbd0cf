"""The calls by which a client has an executor replaced."""

from __future__ import annotations

from typing import TYPE_CHECKING

from whimbrel import _core
from whimbrel._executor.plugins import tear_all_down

if TYPE_CHECKING:
    from whimbrel._executor.worker import TaskWorker


def has_process(dask_worker: TaskWorker) -> bool:
    return dask_worker._executor.owns_process


def end(dask_worker: TaskWorker) -> None:
    """Ends an executor that has a process of its own. Its worker starts another."""
    if has_process(dask_worker):
        tear_all_down(dask_worker)
        _core.exit_executor(0)

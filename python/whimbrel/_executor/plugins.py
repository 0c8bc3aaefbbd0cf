"""The calls that set plugins up in an executor, and tear them down."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from whimbrel._executor.scheduler import SchedulerProxy
    from whimbrel._executor.worker import TaskWorker
    from whimbrel._plugins import SchedulerPlugin, WorkerPlugin


def set_up(name: str, plugin: WorkerPlugin, dask_worker: TaskWorker) -> None:
    dask_worker.plugins[name] = plugin
    dask_worker._executor.finish(plugin.setup(worker=dask_worker))


def tear_down(name: str, dask_worker: TaskWorker) -> None:
    """Does nothing the second time."""
    if (plugin := dask_worker.plugins.pop(name, None)) is not None:
        dask_worker._executor.finish(plugin.teardown(worker=dask_worker))


def tear_all_down(worker: TaskWorker) -> None:
    for name in reversed(list(worker.plugins)):
        try:
            tear_down(name, worker)
        except Exception:
            logging.getLogger("whimbrel").exception("teardown of the worker plugin %s raised", name)


def add_to_scheduler(name: str, plugin: SchedulerPlugin, dask_scheduler: SchedulerProxy) -> None:
    dask_scheduler._executor.add_plugin(name, plugin)


def remove_from_scheduler(name: str, dask_scheduler: SchedulerProxy) -> None:
    if dask_scheduler.plugins.pop(name, None) is None:
        raise ValueError(f"Could not find plugin {name!r} among the current scheduler plugins")

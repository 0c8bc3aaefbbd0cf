"""The executor that a scheduler starts on its own host, and the ``dask_scheduler`` that calls get."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Collection
from typing import Any

from whimbrel import _core
from whimbrel._client.queries import describe_worker
from whimbrel._cluster.records import TaskState, WorkerState
from whimbrel._executor import take_over_streams
from whimbrel._executor.host import Host
from whimbrel._executor.worker import host_of
from whimbrel._plugins import SchedulerPlugin, check, name_of, overrides
from whimbrel._steps import run_blocking

# How often the workers are listed, while a plugin wants to hear of their coming and going.
_WORKER_POLL_S = 0.1


class SchedulerProxy:
    """A scheduler, as code on its host sees it. Attributes set on it last as long as the executor."""

    def __init__(self, executor: SchedulerExecutor) -> None:
        self._executor = executor
        self._folder: str | None = None
        self.address = self.contact_address = executor.link.address
        self.plugins: dict[str, SchedulerPlugin] = {}

    @property
    def id(self) -> str:
        return f"Scheduler-{self._executor.client()._connection.cluster_id}"

    @property
    def workers(self) -> dict[str, WorkerState]:
        """The workers that it has now, by address."""
        infos = self._executor.client()._connection.workers(0).wait()
        return {
            info["address"]: WorkerState(
                **describe_worker(info), address=info["address"], nbytes=info["replica_bytes"]
            )
            for info in infos
        }

    @property
    def tasks(self) -> dict[Any, TaskState]:
        """Every task that it knows now, by key."""
        return {
            task["key"]: TaskState(
                key=task["key"],
                state=task["status"],
                function=task["function"],
                workers=task["workers"],
                nbytes=task["size_bytes"],
            )
            for task in self._executor.client()._connection.tasks(None).wait()
        }

    @property
    def local_directory(self) -> str:
        """A folder that is removed when the scheduler ends."""
        if self._folder is None:
            self._folder = tempfile.mkdtemp(prefix="whimbrel-scheduler-")
            atexit.register(shutil.rmtree, self._folder, ignore_errors=True)
        return self._folder

    @property
    def ip(self) -> str:
        """The host in its address."""
        return host_of(self.address)

    def add_plugin(self, plugin: SchedulerPlugin, *, name: str | None = None) -> None:
        """As ``Client.register_plugin``."""
        check(plugin, SchedulerPlugin)
        self._executor.add_plugin(name or name_of(plugin), plugin)

    def identity(self, n_workers: int = -1) -> dict[str, Any]:
        return run_blocking(self._executor.client()._identity(n_workers)) | {"address": self.address}

    def log_event(self, topic: str | Collection[str], msg: object) -> None:
        self._executor.log_event(topic, msg)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a scheduler cannot leave its executor\nhint: return its .address")

    def __repr__(self) -> str:
        return f"<Scheduler {self.address!r}>"


class SchedulerExecutor(Host):
    link: _core.SchedulerLink
    parameter = "dask_scheduler"

    def __init__(self, link: _core.SchedulerLink, flushes: list[Any]) -> None:
        super().__init__(link.door, flushes, owns_process=True)
        self.link = link
        self.subject = self.scheduler = SchedulerProxy(self)
        self._plugin_lock = threading.RLock()
        self._watching = False

    def serve(self) -> None:
        while (call := self.link.next_call()) is not None:
            self._on_call(*call)
        self._tell_plugins("before_close")
        self._tell_plugins("close")

    def add_plugin(self, name: str, plugin: SchedulerPlugin) -> None:
        with self._plugin_lock:
            if plugin.idempotent and name in self.scheduler.plugins:
                return
            self.finish(plugin.start(self.scheduler))
            self.scheduler.plugins[name] = plugin
            if not self._watching and overrides(plugin, SchedulerPlugin, ("add_worker", "remove_worker")):
                self.start_thread("workers", self._watch_workers, set(self.scheduler.workers))
                self._watching = True

    def _watch_workers(self, known: set[str]) -> None:
        from whimbrel._errors import ClosedClientError

        with contextlib.suppress(ClosedClientError, ConnectionError):
            while True:
                time.sleep(_WORKER_POLL_S)
                present = set(self.scheduler.workers)
                for worker in known - present:
                    cause = f"remove-worker-{time.time()}"
                    self._tell_plugins(
                        "remove_worker", scheduler=self.scheduler, worker=worker, stimulus_id=cause
                    )
                for worker in present - known:
                    self._tell_plugins("add_worker", scheduler=self.scheduler, worker=worker)
                known = present

    def _tell_plugins(self, hook: str, **details: object) -> None:
        for name, plugin in list(self.scheduler.plugins.items()):
            try:
                self.finish(getattr(plugin, hook)(**details))
            except Exception:
                logging.getLogger("whimbrel").exception("%s of the scheduler plugin %s raised", hook, name)


def main() -> None:
    """Serves the scheduler whose socket is standard input, then ends the process and its children."""
    control, flushes = take_over_streams()
    try:
        executor = SchedulerExecutor(_core.SchedulerLink(control), flushes)
        executor.serve()
        # Its client has nobody left to say goodbye to.
        sys.modules["whimbrel._current"].open_clients.clear()
        atexit._run_exitfuncs()
        executor.flush()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        _core.exit_executor(os.EX_SOFTWARE)
    _core.exit_executor(0)

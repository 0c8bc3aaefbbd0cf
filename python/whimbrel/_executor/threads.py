"""The threads of a worker's executor: its slots, and one for each resident that is being serialised."""

from __future__ import annotations

import os
import sys
import threading

from whimbrel import _core
from whimbrel._dask import default
from whimbrel._executor import versions, worker
from whimbrel._executor.host import Host
from whimbrel._imports import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Coroutine
    from concurrent.futures import ThreadPoolExecutor
    from typing import Any

    from whimbrel._executor.actors import Stage


# A worker gives its executor 4,096 tasks at most, so with more waiting, what they wait for never starts.
MOST_SECEDED = 4000
# Names the file from which an executor process reads its worker's extras.
EXTRAS_VARIABLE = "WHIMBREL_WORKER_EXTRAS"


class Executor(Host):
    link: _core.ExecutorLink
    parameter = "dask_worker"

    def __init__(self, link: _core.ExecutorLink, owns_process: bool) -> None:
        self.link = link
        self.subject = self.worker = worker.TaskWorker(self)
        super().__init__(self.worker.scheduler.address, [], owns_process)
        # Where its actors live, once it has any.
        self.stage: Stage | None = None
        # The user's own pool, if its threads are to be the slots.
        self.pool: ThreadPoolExecutor | None = None
        self._extra_threads = 0

    def serve(self) -> bool:
        """Returns when the worker is done with it, and says whether any task was still running."""
        if self.owns_process:
            worker.bind_process(self.worker)
            # A Dask collection that a task computes then runs on the cluster.
            default.claim(self)
        when_imported("multiprocessing.reduction", _serve_children)
        self.link.ready(versions.installed())
        if self.owns_process:
            # Most first tasks need these, and are still on their way. No slot runs yet, so no task can
            # fork in the middle of an import.
            __import__("whimbrel._codec.functions")
            __import__("whimbrel._codec.by_value")
            __import__("faulthandler")
        self._adopt_extras()
        for _ in range(self.worker.nthreads):
            if self.pool is None:
                self.start_thread("slot", self._run_slot)
            else:
                self.pool.submit(self._run_pooled_slot)
        self.start_thread("sampler", _core.sample_stacks, self.link, self.owns_process)
        try:
            return self.link.serve(self._on_call, self._on_serialise)
        finally:
            if self.worker.plugins:
                from whimbrel._executor.plugins import tear_all_down

                tear_all_down(self.worker)
            if self.stage is not None:
                self.stage.close()
            self._wind_down()

    def add_slot_thread(self) -> None:
        """Fills the slot of a task that secedes."""
        if self._extra_threads >= MOST_SECEDED:
            raise RuntimeError(
                f"{MOST_SECEDED} tasks on this worker have seceded already\n"
                "hint: give deeper tasks a higher priority, so that fewer wait at once"
            )
        self._extra_threads += 1
        self.start_thread("slot", self._run_slot)

    def crash(self) -> None:
        """Reports the exception in hand. A process ends, so that its worker replaces it."""
        sys.excepthook(*sys.exc_info())
        if self.owns_process:
            _core.exit_executor(1)

    def _adopt_extras(self) -> None:
        path = os.environ.pop(EXTRAS_VARIABLE, None) if self.owns_process else None
        if path or (not self.owns_process and "whimbrel._executor.extras" in sys.modules):
            from whimbrel._executor.extras import adopt

            adopt(self, path)

    def _run_pooled_slot(self) -> None:
        self._enter_thread()
        self._run_slot()

    def _enter_thread(self) -> None:
        worker.bind_thread(self.worker)
        # The coroutines of tasks run on the loop.
        if threading.current_thread().name != "whimbrel-loop":
            _core.write_as_worker()

    def _run_slot(self) -> None:
        try:
            self.link.run_slot(self._run_coroutine)
        except BaseException:
            self.crash()

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, object]) -> object:
        return self.loop.complete(coroutine)

    def _on_serialise(self, request: int, resident: object) -> None:
        self.start_thread("serialise", self._serialise, request, resident)

    def _serialise(self, request: int, resident: object) -> None:
        try:
            self.link.serialise(request, resident)
        except BaseException as error:
            self.link.fail(request, error)


def _serve_children() -> None:
    from whimbrel._executor.children import install

    install()

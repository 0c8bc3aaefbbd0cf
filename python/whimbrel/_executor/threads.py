"""The threads of one executor: its slots, one for each call, and an event loop if any code needs it."""

from __future__ import annotations

import sys
import threading

from whimbrel import _core
from whimbrel._dask import default
from whimbrel._executor import versions, worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Coroutine
    from typing import Any

    from whimbrel._executor.coroutines import EventLoop


class Executor:
    def __init__(
        self, link: _core.ExecutorLink, flushes: list[Callable[[], None]], owns_process: bool
    ) -> None:
        self.link = link
        self.worker = worker.TaskWorker(self)
        self._flushes = flushes
        self._owns_process = owns_process
        self._loop: EventLoop | None = None
        self._loop_lock = threading.Lock()

    def serve(self) -> bool:
        """Returns when the worker is done with it, and says whether any task was still running."""
        if self._owns_process:
            worker.bind_process(self.worker)
            # A Dask collection that a task computes then runs on the cluster.
            default.claim(self)
        self.link.ready(versions.installed())
        for _ in range(self.worker.nthreads):
            self.add_slot_thread()
        try:
            return self.link.serve(self._on_call, self._on_serialise)
        finally:
            if self._loop is not None:
                self._loop.stop()

    def add_slot_thread(self) -> None:
        self.start_thread("slot", self._run_slot)

    @property
    def loop(self) -> EventLoop:
        from whimbrel._executor.coroutines import EventLoop

        with self._loop_lock:
            if self._loop is None:
                loop = EventLoop()
                self.start_thread("loop", loop.run)
                self._loop = loop
        return self._loop

    def flush(self) -> None:
        for flush in self._flushes:
            try:  # noqa: SIM105, as `contextlib` is slow to import.
                flush()
            except (OSError, ValueError):
                pass

    def crash(self) -> None:
        """Reports the exception in hand. A process ends, so that its worker replaces it."""
        sys.excepthook(*sys.exc_info())
        if self._owns_process:
            _core.exit_executor(1)

    def start_thread(self, name: str, target: Callable[..., object], *args: object) -> None:
        def run() -> None:
            worker.bind_thread(self.worker)
            target(*args)

        threading.Thread(
            target=_core.run_past_exit, args=(run,), name=f"whimbrel-{name}", daemon=True
        ).start()

    def _run_slot(self) -> None:
        try:
            self.link.run_slot(self._flushes, self._run_coroutine)
        except BaseException:
            self.crash()

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, object]) -> object:
        return self.loop.complete(coroutine)

    def _on_call(self, request: int, payload: bytes) -> None:
        self.start_thread("call", self._answer_call, request, payload)

    def _answer_call(self, request: int, payload: bytes) -> None:
        try:
            from whimbrel._executor.calls import run_call

            try:
                value = run_call(self, payload)
            finally:
                self.flush()
            self.link.answer(request, value)
        except BaseException as error:
            self.link.fail(request, error)

    def _on_serialise(self, request: int, resident: object) -> None:
        self.start_thread("serialise", self._serialise, request, resident)

    def _serialise(self, request: int, resident: object) -> None:
        try:
            self.link.serialise(request, resident)
        except BaseException as error:
            self.link.fail(request, error)

"""What the executors of workers and of schedulers share: threads, an event loop, a client and calls."""

from __future__ import annotations

import threading

from whimbrel import _core

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection
    from typing import Any

    from whimbrel._client import Client
    from whimbrel._executor.coroutines import EventLoop
    from whimbrel._options import Duration


class Host:
    link: _core.ExecutorLink | _core.SchedulerLink
    # The parameter under which a call asks for `subject`.
    parameter: str
    subject: Any

    def __init__(self, scheduler: str, flushes: list[Callable[[], None]], owns_process: bool) -> None:
        self.owns_process = owns_process
        self.started_loop: EventLoop | None = None
        self._scheduler = scheduler
        self._flushes = flushes
        self._client: Client | None = None
        self._loop_lock = threading.Lock()
        self._client_lock = threading.RLock()

    @property
    def loop(self) -> EventLoop:
        from whimbrel._executor.coroutines import EventLoop

        with self._loop_lock:
            if self.started_loop is None:
                loop = EventLoop()
                self.start_thread("loop", loop.run)
                self.started_loop = loop
        return self.started_loop

    def client(self, timeout: Duration | None = None) -> Client:
        """Connects on first use, and again if user code has closed the client."""
        from whimbrel._executor.nested import ExecutorClient

        with self._client_lock:
            if self._client is None or self._client.status != "running":
                self._client = ExecutorClient(self, self._scheduler, timeout)
            return self._client

    def finish(self, value: object) -> Any:
        """``value``, or what it comes to if it can be awaited. Never call this on the loop."""
        return self.loop.complete(_awaiting(value)) if hasattr(value, "__await__") else value

    def log_event(self, topic: str | Collection[str], msg: object) -> None:
        # On the loop the client is asynchronous, and nobody awaits this.
        if (sending := self.client().log_event(topic, msg)) is not None:
            self.loop.start(sending)

    def flush(self) -> None:
        for flush in self._flushes:
            try:  # noqa: SIM105, as `contextlib` is slow to import.
                flush()
            except (OSError, ValueError):
                pass

    def start_thread(self, name: str, target: Callable[..., object], *args: object) -> None:
        def run() -> None:
            self._enter_thread()
            target(*args)

        threading.Thread(
            target=_core.run_past_exit, args=(run,), name=f"whimbrel-{name}", daemon=True
        ).start()

    def _enter_thread(self) -> None:
        """Runs first on each thread that the executor starts."""

    def _wind_down(self) -> None:
        if self.started_loop is not None:
            self.started_loop.stop()
        # In a process of its own, the exit handlers close every client.
        if self._client is not None and not self.owns_process:
            self._client.close()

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


async def _awaiting(value: Any) -> object:
    return await value

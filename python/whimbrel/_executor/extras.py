"""The Python that a scheduler's or worker's own arguments ask for, set up in its executor.

A worker's executors do that before their first task. One in a process of its own reads it from the
worker's process, and one on threads finds it in ``plans``.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from whimbrel import _core, _plugins
from whimbrel._executor import plugins, preloads
from whimbrel._executor.calls import run_call
from whimbrel._loops import Loop

if TYPE_CHECKING:
    from whimbrel._cluster.plan import WorkerPlan
    from whimbrel._executor.threads import Executor

plans: weakref.WeakSet[WorkerPlan] = weakref.WeakSet()

_NAME = "whimbrel-arguments"
# An executor that ends spends this long, at most, on taking its report back.
_WITHDRAW_PATIENCE_S = 0.2

_Measures = Mapping[str, Callable[[Any], Any]]


@dataclasses.dataclass
class Extras:
    """The fields are Dask's arguments. A service is a class, or a class and its keywords."""

    preloads: preloads.Preloads
    plugins: Sequence[Any] = ()
    services: Mapping[Any, Any] | None = None
    extensions: _Measures | None = None
    config: Mapping[str, Any] | None = None
    metrics: _Measures | None = None
    startup_information: _Measures | None = None
    report_interval_s: float = 1.0
    pool: Any = None


class _Running(_plugins.WorkerPlugin, _plugins.SchedulerPlugin):
    """Extras in one executor. As a plugin it hears of that executor's end."""

    def __init__(self, extras: Extras, subject: Any) -> None:
        self._extras, self._subject, self._host = extras, subject, subject._executor
        self._modules: list[ModuleType] = []
        self._ended = threading.Event()
        self._report_lock = threading.Lock()
        self._reported: bytes | None = None
        self.error: Exception | None = None
        subject.plugins[_NAME] = self

    def begin(self, add_plugin: Callable[[str, Any], None]) -> None:
        extras, subject = self._extras, self._subject
        if extras.config:
            import dask

            dask.config.set(dict(extras.config))
        subject.extensions = {name: make(subject) for name, make in (extras.extensions or {}).items()}
        for outcome in extras.preloads.set_up(subject, self._modules):
            self._host.finish(outcome)
        for plugin in extras.plugins:
            add_plugin(_plugins.name_of(plugin), plugin)
        # The process of a rank stands beside its worker's main executor, which has the ports and reports.
        if "WHIMBREL_RANK" in os.environ and self._host.owns_process and hasattr(subject, "nthreads"):
            return
        subject.services = {}
        for place, service in (extras.services or {}).items():
            self._host.finish(self._start_service(place, service))
        if extras.metrics or extras.startup_information:
            facts = {name: self._measure(ask) for name, ask in (extras.startup_information or {}).items()}
            self._report(facts)
            self._host.start_thread("metrics", self._keep_reporting, facts)

    async def _start_service(self, place: Any, service: Any) -> None:
        name, where = place if isinstance(place, tuple) else (place, 0)
        host, _, port = (
            str(where).rpartition(":") if not isinstance(where, tuple) else (where[0], "", where[1])
        )
        cls, options = service if isinstance(service, tuple) else (service, {})
        made = cls(self._subject, io_loop=Loop(self._host.loop.asyncio_loop), **options)
        made.listen((host or self._subject.ip, int(port)))
        self._subject.services[name] = made

    async def _stop_services(self) -> None:
        for service in self._subject.services.values():
            if hasattr(stopping := service.stop(), "__await__"):
                await stopping

    def _measure(self, ask: Callable[[Any], Any]) -> Any:
        return self._host.finish(ask(self._subject))

    def _report(self, facts: dict[str, Any]) -> None:
        metrics = {}
        for name, ask in (self._extras.metrics or {}).items():
            # As in Dask, one that raises is left out: what it measures may not exist yet.
            with contextlib.suppress(Exception):
                metrics[name] = self._measure(ask)
        payload = _core.dumps((facts, metrics))
        with self._report_lock:
            if payload == self._reported or self._ended.is_set():
                return
            sending = self._tell("store", lambda name: ([([name], (payload, []))], True))
            self._reported = payload
        sending.answer().wait()

    def _tell(self, verb: str, arguments: Callable[[str], tuple[Any, ...]]) -> _core.Call:
        from whimbrel._client.queries import report_name

        name = report_name(self._subject.address)
        call: _core.Call = self._host.client()._coordinator.call(verb, "metadata", *arguments(name))
        return call

    def _keep_reporting(self, facts: dict[str, Any]) -> None:
        while self._extras.metrics and not self._ended.wait(self._extras.report_interval_s):
            try:
                self._report(facts)
            except Exception:
                if not self._ended.is_set():
                    logging.getLogger("whimbrel").exception("this worker's metrics are no longer reported")
                return

    def teardown(self, worker: Any) -> None:
        self.close()

    def close(self) -> None:
        with self._report_lock:
            self._ended.set()
        for outcome in preloads.tear_down(self._subject, self._modules):
            self._host.finish(outcome)
        if getattr(self._subject, "services", None):
            self._host.finish(self._stop_services())
        if self._extras.pool is not None:
            self._extras.pool.shutdown(wait=False)
        if self._reported is not None and self._host._client.status == "running":
            with contextlib.suppress(Exception):
                self._tell("remove", lambda name: ([name],)).answer().wait(_WITHDRAW_PATIENCE_S)


def on_scheduler(extras: Extras, dask_scheduler: Any) -> None:
    _Running(extras, dask_scheduler).begin(dask_scheduler._executor.add_plugin)


def on_worker(extras: Extras, dask_worker: Any) -> None:
    """An error is logged, and kept for ``failure``."""
    running = _Running(extras, dask_worker)
    dask_worker._executor.pool = extras.pool
    try:
        running.begin(lambda name, plugin: plugins.set_up(name, plugin, dask_worker))
    except Exception as error:
        running.error = error
        logging.getLogger("whimbrel").exception("setting up the worker %s raised", dask_worker.name)


def failure(dask_worker: Any) -> tuple[str, str, bytes] | None:
    error = dask_worker.plugins[_NAME].error
    return None if error is None else _core.dump_exception(error)


def adopt(executor: Executor, path: str | None) -> None:
    """Sets up the extras of the executor's worker, if it has any."""
    if path is None:
        worker_id = executor.link.identity()["id"]
        for plan in list(plans):
            if plan.extras is not None and plan.core.serves(worker_id):
                on_worker(plan.extras, executor.worker)
    # The variable also reaches the executors of a worker that one of this worker's commands starts.
    elif path.startswith(f"/proc/{os.getppid()}/"):
        with open(path, "rb") as file:
            run_call(executor, file.read())

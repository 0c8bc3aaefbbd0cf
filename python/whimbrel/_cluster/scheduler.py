"""A scheduler in the calling process."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from whimbrel import _core
from whimbrel._cluster.arguments import chosen_host, count, dashboard_place, listen_address, refuse
from whimbrel._cluster.plan import gather_extras
from whimbrel._cluster.records import TaskState, WorkerState
from whimbrel._cluster.service import Service
from whimbrel._compat.settings import ALLOWED_FAILURES, IDLE_TIMEOUT, WORKER_TTL, Settings
from whimbrel._options import seconds
from whimbrel._security import as_security, credentials
from whimbrel._steps import Steps

DEFAULT_DASHBOARD = ":8787"
_CONNECT_TIMEOUT_S = 30.0


def _with_keywords(services: Mapping[Any, Any], keywords: Mapping[str, Mapping[str, Any]]) -> dict[Any, Any]:
    """Each service as its class and its keywords, with those that are given under its name."""
    found, left = {}, dict(keywords)
    for place, service in services.items():
        cls, own = service if isinstance(service, tuple) else (service, {})
        found[place] = cls, {**own, **left.pop(place[0] if isinstance(place, tuple) else place, {})}
    if left:
        raise ValueError(f"service_kwargs names {sorted(left)}, and services does not")
    return found


class Scheduler(Service[_core.SchedulerHandle]):
    """A scheduler on threads of this process: ``async with Scheduler() as s``.

    It listens on loopback unless ``host`` says otherwise, and has a dashboard if ``dashboard`` or
    ``dashboard_address`` asks for one. With ``state_dir`` it keeps a journal there, and resumes from it.
    ``preload``, ``plugins``, ``extensions`` and ``services`` are set up in the executor that
    ``Client.run_on_scheduler`` uses. ``contact_address`` is what a ``SpecCluster`` gives its workers.
    """

    def __init__(
        self,
        *,
        services: Mapping[Any, Any] | None = None,
        service_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
        allowed_failures: int | None = None,
        extensions: Mapping[str, Any] | None = None,
        scheduler_file: str | os.PathLike[str] | None = None,
        worker_ttl: float | str | None = None,
        idle_timeout: float | str | None = None,
        interface: str | None = None,
        host: str | None = None,
        port: int = 0,
        protocol: str | None = None,
        security: Any = None,
        dashboard_address: str | int | None = None,
        dashboard: bool | None = None,
        http_prefix: str = "/",
        preload: Any = None,
        preload_argv: Any = (),
        plugins: Iterable[Any] = (),
        contact_address: str | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        **unsupported: Any,
    ) -> None:
        refuse("Scheduler", unsupported)
        settings = Settings()
        settings.refuse_unsupported("scheduler")
        host = chosen_host(host, interface)
        self.contact_address = contact_address
        self._extras = gather_extras(
            "SchedulerPlugin",
            preload,
            preload_argv,
            plugins=plugins,
            services=_with_keywords(services or {}, service_kwargs or {}),
            extensions=extensions,
        )
        if dashboard and dashboard_address is None:
            dashboard_address = DEFAULT_DASHBOARD
        places = [] if dashboard is False or dashboard_address is None else [dashboard_address]
        if places == [DEFAULT_DASHBOARD]:
            places.append(":0")
        self.security = as_security(security)
        if self.security.require_encryption and "://" not in (host or ""):
            protocol = protocol or "tls"
        self._plan = _core.SchedulerPlan(
            address=listen_address(protocol, host, port),
            credentials=credentials(self.security, "scheduler"),
            dashboard_places=[dashboard_place(place) for place in places],
            dashboard_prefix=http_prefix,
            state_dir=state_dir,
            scheduler_file=scheduler_file,
            allowed_failures=count(settings.get(ALLOWED_FAILURES, allowed_failures), "allowed_failures"),
            worker_timeout_s=seconds(settings.get(WORKER_TTL, worker_ttl), "worker_ttl"),
            idle_timeout_s=seconds(settings.get(IDLE_TIMEOUT, idle_timeout), "idle_timeout"),
        )

    def _launch(self) -> _core.Operation[_core.SchedulerHandle]:
        return self._plan.start()

    def _equip(self) -> Steps[None]:
        if self._extras is None:
            return
        from whimbrel._executor.calls import encode_call
        from whimbrel._executor.extras import on_scheduler

        payload, shown = (
            encode_call(on_scheduler, [self._extras], {}),
            credentials(self.security, "scheduler"),
        )
        connection = yield _core.Connection.open(self, self._local_address, _CONNECT_TIMEOUT_S, shown)
        [(_, error)] = yield connection.call([connection.scheduler_contact], payload)
        yield connection.close()
        if error is not None:
            raise error

    @property
    def address(self) -> str:
        return self._handle.address

    @property
    def scheduler_address(self) -> str:
        return self.address

    @property
    def _local_address(self) -> str:
        return self._handle.local_address

    @property
    def dashboard_link(self) -> str:
        """The dashboard's address with its token, or ``""`` if there is none."""
        return self._handle.dashboard_link or ""

    @property
    def tasks(self) -> dict[Hashable, TaskState]:
        """Every task that the scheduler knows now, by key."""
        return {task["key"]: TaskState(**task) for task in self._handle.tasks().wait()}

    @property
    def workers(self) -> dict[str, WorkerState]:
        """The workers that it has now, by address."""
        return {worker["address"]: WorkerState(**worker) for worker in self._handle.workers().wait()}

    async def close(self) -> None:
        await self._close()

    def __repr__(self) -> str:
        state = "closed" if self._is_closed else "not started" if self._started is None else self.address
        return f"<Scheduler {state}>"

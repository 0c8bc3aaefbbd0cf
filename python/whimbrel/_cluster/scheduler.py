"""A scheduler in the calling process."""

from __future__ import annotations

import os
from collections.abc import Hashable
from typing import Any

from whimbrel import _core
from whimbrel._cluster.arguments import count, dashboard_place, listen_address, refuse
from whimbrel._cluster.records import TaskState, WorkerState
from whimbrel._cluster.service import Service
from whimbrel._compat.settings import ALLOWED_FAILURES, IDLE_TIMEOUT, WORKER_TTL, Settings
from whimbrel._options import seconds
from whimbrel._security import as_security, credentials

DEFAULT_DASHBOARD = ":8787"


class Scheduler(Service[_core.SchedulerHandle]):
    """A scheduler on threads of this process: ``async with Scheduler() as s``.

    It listens on loopback unless ``host`` says otherwise, and has a dashboard if ``dashboard`` or
    ``dashboard_address`` asks for one. With ``state_dir`` it keeps a journal there, and resumes from it.
    """

    def __init__(
        self,
        *,
        allowed_failures: int | None = None,
        scheduler_file: str | os.PathLike[str] | None = None,
        worker_ttl: float | str | None = None,
        idle_timeout: float | str | None = None,
        host: str | None = None,
        port: int = 0,
        protocol: str | None = None,
        security: Any = None,
        dashboard_address: str | int | None = None,
        dashboard: bool | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        **unsupported: Any,
    ) -> None:
        refuse("Scheduler", unsupported)
        settings = Settings()
        settings.refuse_unsupported("scheduler")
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
            state_dir=state_dir,
            scheduler_file=scheduler_file,
            allowed_failures=count(settings.get(ALLOWED_FAILURES, allowed_failures), "allowed_failures"),
            worker_timeout_s=seconds(settings.get(WORKER_TTL, worker_ttl), "worker_ttl"),
            idle_timeout_s=seconds(settings.get(IDLE_TIMEOUT, idle_timeout), "idle_timeout"),
        )

    def _launch(self) -> _core.Operation[_core.SchedulerHandle]:
        return self._plan.start()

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

"""The arguments that a ``Worker`` and the workers of a ``LocalCluster`` share, checked."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from whimbrel import _core
from whimbrel._cluster.arguments import count, refuse
from whimbrel._compat.settings import RESOURCES, TEMPORARY_DIRECTORY, Settings
from whimbrel._options import Duration, seconds
from whimbrel._security import Security, credentials
from whimbrel._steps import Steps

if TYPE_CHECKING:
    from whimbrel._executor.extras import Extras

# A worker's profile is cut into periods of this length.
_PROFILE_PERIOD_S = 1.0


def gather_extras(plugin_base: str, preload: Any, preload_argv: Any, **fields: Any) -> Extras | None:
    """None if all are empty, so that a plain cluster imports nothing for them."""
    given = {name: value for name, value in fields.items() if value}
    if not (preload or preload_argv or given):
        return None
    from whimbrel import _plugins
    from whimbrel._executor.extras import Extras
    from whimbrel._executor.preloads import Preloads

    given["plugins"] = list(given.get("plugins", ()))
    for plugin in given["plugins"]:
        _plugins.check(plugin, getattr(_plugins, plugin_base))
    return Extras(Preloads(preload, preload_argv), **given)


class WorkerPlan:
    """It must outlive the workers that are started from it, since their new executors read from it."""

    def __init__(
        self,
        owner: str,
        *,
        processes: bool,
        security: Security,
        nthreads: int | None = None,
        memory_limit: str | float | None = "auto",
        resources: Mapping[str, float] | None = None,
        local_directory: str | os.PathLike[str] | None = None,
        death_timeout: Duration | None = None,
        env: Mapping[str, object] | None = None,
        preload: Any = None,
        preload_argv: Any = None,
        plugins: Iterable[Any] = (),
        services: Mapping[Any, Any] | None = None,
        extensions: Mapping[str, Any] | None = None,
        config: Mapping[str, Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
        startup_information: Mapping[str, Any] | None = None,
        heartbeat_interval: Duration | None = None,
        profile_cycle_interval: Duration | None = None,
        _pool: Any = None,
        **unsupported: Any,
    ) -> None:
        refuse(owner, unsupported)
        if not processes and (env or config):
            raise ValueError("env and config need processes=True: threads share those of this process")
        if (
            seconds(profile_cycle_interval, "profile_cycle_interval") or _PROFILE_PERIOD_S
        ) < _PROFILE_PERIOD_S:
            raise NotImplementedError("a profile_cycle_interval of under a second is not supported")
        settings = Settings()
        settings.refuse_unsupported("worker", "nanny")
        self.extras = gather_extras(
            "WorkerPlugin",
            preload,
            preload_argv,
            plugins=plugins,
            services=services,
            extensions=extensions,
            config=config,
            metrics=metrics,
            startup_information=startup_information,
            report_interval_s=metrics and seconds(heartbeat_interval, "heartbeat_interval"),
            pool=_pool,
        )
        if processes:
            env = {**settings.executor_environment(), **(env or {}), **self._ship_extras()}
        self.core = _core.WorkerPlan(
            processes=processes,
            credentials=credentials(security, "worker"),
            slots=count(nthreads, "nthreads") or _core.available_slots(),
            memory_limit=str(memory_limit or 0),
            resources=[(name, float(n)) for name, n in (settings.get(RESOURCES, resources) or {}).items()],
            local_directory=settings.get(TEMPORARY_DIRECTORY, local_directory),
            death_timeout_s=seconds(death_timeout, "death_timeout"),
            environment=[(name, str(value)) for name, value in (env or {}).items()],
        )
        if self.extras is not None and not processes:
            from whimbrel._executor.extras import plans

            plans.add(self)

    def check_extras(self, workers: Iterable[_core.WorkerHandle]) -> Steps[None]:
        """Waits until they have set the extras up, and raises what that raised."""
        if self.extras is not None:
            from whimbrel._executor.calls import encode_call
            from whimbrel._executor.extras import failure

            for worker in workers:
                if failed := (yield worker.call(encode_call(failure, (), {}))):
                    raise _core.load_exception(*failed)

    def _ship_extras(self) -> dict[str, str]:
        """Puts them in a file in memory, and returns the variable that leads executors to it."""
        if self.extras is None:
            return {}
        from whimbrel._executor.calls import encode_call
        from whimbrel._executor.extras import on_worker
        from whimbrel._executor.threads import EXTRAS_VARIABLE

        payload = encode_call(on_worker, [self.extras], {})
        descriptor = os.memfd_create("whimbrel-extras")
        weakref.finalize(self, os.close, descriptor)
        with open(descriptor, "wb", closefd=False) as file:
            file.write(payload)
        return {EXTRAS_VARIABLE: f"/proc/{os.getpid()}/fd/{descriptor}"}

"""What ``SSHCluster`` and ``SLURMCluster`` share: workers that another system starts, in groups."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Mapping
from typing import Any

from whimbrel import _core
from whimbrel._cluster.base import Cluster
from whimbrel._errors import WorkerStartTimeoutError
from whimbrel._options import seconds, whole_number
from whimbrel._security import Security, as_security, credentials
from whimbrel._steps import Steps, already, run_async, run_blocking

logger = logging.getLogger("whimbrel.cluster")

CONNECT_TIMEOUT_S = 30.0


class ManagedCluster(Cluster[_core.FleetHandle]):
    _connection: _core.Connection

    def _open(self) -> Steps[_core.FleetHandle]:
        """Starts the scheduler and the fleet. It leaves nothing running if it fails."""
        raise NotImplementedError

    def _secure(self, security: Any) -> None:
        # Other hosts cannot have a certificate that is only in memory, so `True` goes by the secret.
        self.security = Security(require_encryption=True) if security is True else as_security(security)

    def _tls_options(self, role: str) -> dict[str, Any]:
        """The flags that give a daemon its certificate, by a path that every host must have."""
        files = self.security.get_tls_config_for_role(role)
        if not (self.security.require_encryption or files["cert"]):
            return {}
        paths = {f"tls_{part}": files[part] for part in ("ca_file", "cert", "key") if files.get(part)}
        if any("\n" in os.fspath(path) for path in paths.values()):
            raise ValueError(
                "other hosts need certificates that are in files\n"
                'hint: protocol="tls" alone needs none, as it takes its identity from the secret'
            )
        return {"protocol": "tls", **{flag: os.path.abspath(path) for flag, path in paths.items()}}

    def _connect(self, address: str) -> Steps[None]:
        self._connection = yield _core.Connection.open(
            self, address, CONNECT_TIMEOUT_S, credentials(self.security, "client")
        )

    def _starting_steps(self) -> Steps[None]:
        self._adopt((yield from self._open()))
        threading.Thread(
            target=_log_problems, args=(self._handle,), name="whimbrel-cluster", daemon=True
        ).start()

    async def _start(self) -> None:
        await run_async(self._starting_steps())
        if self._is_closed:
            await self._close()

    def _run(self, steps: Steps[Any], timeout: float | None = None) -> Any:
        return (run_async if self.asynchronous else run_blocking)(steps, timeout)

    def _resize(self, sizing: _core.Sizing) -> None:
        if self._is_closed:
            raise RuntimeError("the cluster is closed")
        self._handle.resize(sizing)

    def _hold_size(self) -> None:
        self._scale_to(len(self.plan))

    def _scale_to(self, groups: int) -> Any:
        self._resize(_core.Sizing.fixed(groups))
        self._adaptive = None
        return _Scaled() if self.asynchronous else None

    @property
    def dashboard_link(self) -> str:
        """The dashboard's address with its token, or ``""`` if there is none."""
        return self._connection.dashboard_link or ""

    @property
    def plan(self) -> set[str]:
        """The names of the groups of workers that have been asked for, and have not ended."""
        return {name for name, _ in self._handle.groups()}

    requested = plan

    @property
    def observed(self) -> set[str]:
        """Those of ``plan`` that have joined."""
        return {name for name, has_joined in self._handle.groups() if has_joined}

    def wait_for_workers(self, n_workers: int, timeout: float | str | None = None) -> Any:
        """Waits until the scheduler has that many workers. A timeout says why others did not start."""
        n_workers, limit = whole_number(n_workers, "n_workers", 1), seconds(timeout)

        def steps() -> Steps[None]:
            try:
                yield self._connection.workers(n_workers)
            except TimeoutError:
                present = len(self._connection.workers(0).wait(CONNECT_TIMEOUT_S))
                error = WorkerStartTimeoutError(present, n_workers, limit or 0)
                for problem in self._handle.problems()[-1:]:
                    error.add_note(problem)
                raise error from None

        return self._run(steps(), limit)

    def __repr__(self) -> str:
        kind = type(self).__name__
        if self._started is None or self._is_closed:
            return f"{kind}({self.name}, {'closed' if self._is_closed else 'not started'})"
        size = f"running={len(self.observed)} of {len(self.plan)}"
        return f"{kind}({self.name}, {self.scheduler_address!r}, {size})"


class _Scaled:
    """May be awaited, or not."""

    def __await__(self) -> Any:
        return already(None)


def _log_problems(fleet: _core.FleetHandle) -> None:
    seen = 0
    while True:
        seen, problems = fleet.problems_after(seen).wait()
        if not problems:
            return
        for problem in dict.fromkeys(problems):
            logger.error("%s", problem)


def flags(options: Mapping[str, Any]) -> list[str]:
    """``{"memory_limit": "4GB"}`` as ``["--memory-limit=4GB"]``. None and False give no flag."""
    words = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, Mapping):
            value = ",".join(f"{key}={amount}" for key, amount in value.items())
        if value is not None and value is not False:
            words.append(flag if value is True else f"{flag}={value}")
    return words

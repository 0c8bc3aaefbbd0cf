"""``SSHCluster``: a scheduler and workers on hosts that the user's own ``ssh`` reaches."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from whimbrel import _core
from whimbrel._cluster.arguments import refuse
from whimbrel._cluster.base import GroupShape
from whimbrel._cluster.managed import ManagedCluster, flags
from whimbrel._options import size_bytes
from whimbrel._steps import Steps, run_blocking

# The options of `ssh` for those of asyncssh, which Dask's `connect_options` are.
_SSH_OPTIONS = {
    "username": "User",
    "port": "Port",
    "client_keys": "IdentityFile",
    "known_hosts": "UserKnownHostsFile",
    "tunnel": "ProxyJump",
    "connect_timeout": "ConnectTimeout",
    "keepalive_interval": "ServerAliveInterval",
}
_WORKER_CLASSES = (
    "distributed.Nanny",
    "distributed.Worker",
    "dask.distributed.Nanny",
    "dask.distributed.Worker",
)
# Dask's keywords, where they differ from the flags of the commands.
_WORKER_FLAGS = {"n_workers": "nworkers", "port": "worker_port"}
_SCHEDULER_FLAGS = {"worker_ttl": "worker_timeout"}


class SSHCluster(ManagedCluster):
    """Runs the scheduler on the first of ``hosts``, and workers on each of the others.

    It logs in with the ``ssh`` command, so its config, keys and agent apply, and nothing may prompt.
    ``connect_options`` and ``remote_python`` are for every host, or lists with one for each.
    ``worker_options`` and ``scheduler_options`` are the flags of ``whimbrel worker`` and ``whimbrel
    scheduler``, spelled as keywords: ``{"n_workers": 4, "nthreads": 2}``.

    It returns when every host has joined. If one cannot, it names it and ends the rest. The remote
    processes end with this one, however that ends.
    """

    def __init__(
        self,
        hosts: Sequence[str] | None = None,
        connect_options: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        worker_options: Mapping[str, Any] | None = None,
        scheduler_options: Mapping[str, Any] | None = None,
        worker_class: str = "distributed.Nanny",
        remote_python: str | Sequence[str] | None = None,
        *,
        name: str | None = None,
        asynchronous: bool = False,
        security: Any = None,
        **unsupported: Any,
    ) -> None:
        refuse(
            "SSHCluster",
            {**unsupported, "worker_class": None if worker_class in _WORKER_CLASSES else worker_class},
        )
        if not hosts or isinstance(hosts, str):
            raise ValueError(f"hosts={hosts!r} must be a list: the scheduler's host, then the workers'")
        self.name = name or os.urandom(4).hex()
        self.asynchronous = asynchronous
        self._secure(security)
        options = map(_ssh_arguments, _for_each(hosts, connect_options or {}, "connect_options"))
        pythons = map(os.fspath, _for_each(hosts, remote_python or sys.executable, "remote_python"))
        self._head, *self._logins = zip(hosts, options, pythons, strict=True)
        self._most_groups = len(self._logins)

        self._worker_options = {
            _WORKER_FLAGS.get(key, key): value for key, value in (worker_options or {}).items()
        }
        if "name" in self._worker_options:
            raise ValueError("workers are named after their cluster\nhint: give SSHCluster(name=...)")
        given = {_SCHEDULER_FLAGS.get(key, key): value for key, value in (scheduler_options or {}).items()}
        if given.get("dashboard") is False or given.get("dashboard_address", "") is None:
            given["no_dashboard"] = True
        self._scheduler_options = {"port": 0, **given}
        if not asynchronous:
            run_blocking(self._starting_steps())

    def _open(self) -> Steps[_core.FleetHandle]:
        options = self._scheduler_options
        is_alone = all(host == self._head[0] for host, _, _ in self._logins)
        fallback = None
        if not (options.get("host") or options.get("interface")):
            # Workers on other hosts cannot dial a scheduler that listens on loopback.
            fallback = "127.0.0.1" if is_alone else "0.0.0.0"
        arguments = flags({**self._tls_options("scheduler"), **options})
        scheduler = yield _core.RemoteScheduler.start(self._head, arguments, fallback)
        closing = scheduler.close
        try:
            self._address: str = scheduler.address
            yield from self._connect(self._address)
            worker = [self._address, *flags({**self._tls_options("worker"), **self._worker_options})]
            fleet = _core.FleetHandle.ssh(self._connection, self.name, scheduler, self._logins, worker)
            closing = fleet.close
            fleet.resize(_core.Sizing.fixed(len(self._logins)))
            if problem := (yield fleet.joined(len(self._logins))):
                raise RuntimeError(problem)
            yield self._connection.workers(len(self._logins) * self._group_shape().workers)
        except BaseException:
            yield closing()
            raise
        return fleet

    @property
    def scheduler_address(self) -> str:
        _ = self._handle
        return self._address

    def _group_shape(self) -> GroupShape:
        count, threads, memory = map(self._worker_options.get, ("nworkers", "nthreads", "memory_limit"))
        workers = count if isinstance(count, int) and count > 0 else 1
        is_size = memory not in (None, "auto") and not (isinstance(memory, int | float) and memory <= 1)
        memory_bytes = workers * size_bytes(memory, "memory_limit") if memory and is_size else None
        return GroupShape(workers, threads and workers * threads, memory_bytes)

    def scale(self, n: int = 0, memory: str | int | None = None, cores: int | None = None) -> Any:
        """Uses as many of the hosts as ``n`` workers need, or that ``memory`` and ``cores``.

        It does not wait. Workers hand over their results first, and the last stays while it holds any.
        """
        return self._scale_to(self._groups_for(n, memory, cores))


def _for_each(hosts: Sequence[str], value: Any, name: str) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * len(hosts)
    if len(value) != len(hosts):
        raise ValueError(f"{name} has {len(value)} entries, for {len(hosts)} hosts")
    return list(value)


def _ssh_arguments(options: Mapping[str, Any]) -> list[str]:
    arguments = []
    for name, given in options.items():
        values = [str(value) for value in (given if isinstance(given, list | tuple) else [given])]
        if name == "config":
            arguments += [word for value in values for word in ("-F", "none" if given is None else value)]
        elif name == "known_hosts" and given is None:
            arguments += ["-o", "StrictHostKeyChecking=no", "-o", f"UserKnownHostsFile={os.devnull}"]
        elif name not in _SSH_OPTIONS:
            raise NotImplementedError(
                f"connect_options[{name!r}] is not supported\nhint: set it in ~/.ssh/config"
            )
        elif given is not None:
            # A path may hold spaces, at which `ssh` would split it.
            quote = '"' if _SSH_OPTIONS[name].endswith("File") else ""
            arguments += [
                word for value in values for word in ("-o", f"{_SSH_OPTIONS[name]}={quote}{value}{quote}")
            ]
    return arguments

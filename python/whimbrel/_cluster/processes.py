"""``SubprocessCluster``: the ``whimbrel`` daemons as children of this process, which end with it."""

from __future__ import annotations

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator, Mapping
from typing import Any, Self

from whimbrel import _core
from whimbrel._cluster.arguments import LOOPBACK, WARNING, count, shape
from whimbrel._cluster.managed import flags
from whimbrel._cluster.scheduler import DEFAULT_DASHBOARD
from whimbrel._cluster.spec import SpecCluster
from whimbrel._rpc import rpc

_PROGRAM = "from whimbrel._cli import main; main(tethered=True)"
_POLL_S = 0.02
# Dask's keywords, where they differ from the flags of the commands.
_FLAGS = {"scheduler": {"worker_ttl": "worker_timeout"}, "worker": {"port": "worker_port"}}


def SubprocessCluster(
    host: str | None = None,
    scheduler_port: int = 0,
    scheduler_kwargs: Mapping[str, Any] | None = None,
    dashboard_address: str | None = DEFAULT_DASHBOARD,
    worker_class: str = "distributed.Nanny",
    n_workers: int | None = None,
    threads_per_worker: int | None = None,
    worker_kwargs: Mapping[str, Any] | None = None,
    silence_logs: int = WARNING,
    **kwargs: Any,
) -> SpecCluster:
    """A ``SpecCluster`` whose scheduler and workers are each a process on this machine.

    ``scheduler_kwargs`` and ``worker_kwargs`` are the flags of ``whimbrel scheduler`` and ``whimbrel
    worker``, spelled as keywords. The rest is as for ``LocalCluster``, and ``kwargs`` go to the cluster.
    """
    if worker_class.removeprefix("dask.") not in ("distributed.Nanny", "distributed.Worker"):
        raise NotImplementedError(f"SubprocessCluster does not support worker_class={worker_class!r}")
    sizes = count(n_workers, "n_workers"), count(threads_per_worker, "threads_per_worker")
    size, threads = shape(_core.available_slots(), True, *sizes)
    shared = {"host": host or LOOPBACK, "silence_logs": silence_logs}
    scheduler = {
        **shared,
        "port": scheduler_port,
        # Left to itself, the command takes a free port when the usual one is in use.
        "dashboard_address": None if dashboard_address == DEFAULT_DASHBOARD else dashboard_address,
        "no_dashboard": dashboard_address is None,
        **(scheduler_kwargs or {}),
    }
    memory_limit = _core.available_memory_bytes() // size if size else "auto"
    options = {**shared, "nthreads": threads, "memory_limit": memory_limit, **(worker_kwargs or {})}
    worker = {"cls": _WorkerProcess, "options": {**options, "memory_limit": options["memory_limit"] or 0}}
    workers = dict.fromkeys(range(size), worker)
    return SpecCluster(workers, {"cls": _SchedulerProcess, "options": scheduler}, worker, **kwargs)


class _Daemon:
    """It ends when its standard input closes."""

    _command: str
    _process: subprocess.Popen[bytes]

    def __init__(self, silence_logs: int, **options: Any) -> None:
        self._flags = flags({_FLAGS[self._command].get(name, name): value for name, value in options.items()})
        self._level = "error" if silence_logs is True or silence_logs >= WARNING else "info"

    @property
    def pid(self) -> int:
        return self._process.pid

    async def _start(self) -> Self:
        raise NotImplementedError

    async def _spawn(self, arguments: list[str], is_ready: Callable[[], Any]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, self._command, *arguments, *self._flags],
            stdin=subprocess.PIPE,
            env={"WHIMBREL_LOG": self._level, **os.environ},
            # Ctrl-C at the terminal is for the script alone.
            start_new_session=True,
        )
        try:
            while not await is_ready():
                if (status := self._process.poll()) is not None:
                    raise RuntimeError(f"whimbrel {self._command} exited with {status}: see standard error")
                await asyncio.sleep(_POLL_S)
        except BaseException:
            await self.close()
            raise

    async def finished(self) -> None:
        if self._process.poll() is None:
            loop, ended, descriptor = asyncio.get_running_loop(), asyncio.Event(), os.pidfd_open(self.pid)
            loop.add_reader(descriptor, ended.set)
            try:
                await ended.wait()
            finally:
                loop.remove_reader(descriptor)
                os.close(descriptor)
        self._process.wait()

    async def close(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        await self.finished()

    def __await__(self) -> Generator[Any, None, Self]:
        return self._start().__await__()


class _SchedulerProcess(_Daemon):
    _command = "scheduler"

    def __init__(self, scheduler_file: str | None = None, **options: Any) -> None:
        if scheduler_file is not None:
            raise NotImplementedError(
                "SubprocessCluster takes no scheduler_file\nhint: use write_scheduler_file"
            )
        super().__init__(**options)

    async def _start(self) -> Self:
        with tempfile.TemporaryDirectory(prefix="whimbrel-") as folder:
            path = os.path.join(folder, "scheduler.json")

            async def is_written() -> bool:
                return os.path.exists(path)

            await self._spawn(["--scheduler-file", path], is_written)
            with open(path, encoding="utf-8") as file:
                self.address: str = json.load(file)["address"]
        return self


class _WorkerProcess(_Daemon):
    _command = "worker"

    def __init__(self, scheduler: str, name: object, **options: Any) -> None:
        super().__init__(name=str(name), **options)
        self._scheduler = scheduler

    async def _start(self) -> Self:
        async with rpc(self._scheduler) as scheduler:

            async def has_joined() -> bool:
                return any(
                    info["pid"] == self.pid for info in (await scheduler.identity())["workers"].values()
                )

            await self._spawn([self._scheduler], has_joined)
        return self

"""Plugins that install software on the scheduler's host and on every worker, present or to come."""

from __future__ import annotations

import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from whimbrel._coordination.locks import Lock
from whimbrel._plugins import SchedulerPlugin, WorkerPlugin


class InstallPlugin(SchedulerPlugin):
    """Calls ``install_fn`` on the scheduler's host, then in every executor before its next task.

    The calls on one host take turns, and each must do no harm when it is repeated. With
    ``restart_workers``, the executors that are there are then replaced, as by ``Client.restart_workers``.
    """

    idempotent = True

    def __init__(self, install_fn: Callable[[], None], restart_workers: bool) -> None:
        if not callable(install_fn):
            raise TypeError(f"install_fn={install_fn!r} must be callable")
        self._install_fn = install_fn
        self.restart_workers = restart_workers
        self.name = f"{type(self).__name__}-{os.urandom(16).hex()}"

    def start(self, scheduler: Any) -> None:
        on_workers = _InstallOnWorkers(self._install_fn)
        on_workers.setup(scheduler)
        client = scheduler._executor.client()
        client.register_plugin(on_workers, self.name)
        if self.restart_workers:
            client._run(client._replace_executors(client._run(client._python_workers()), set()))


class PipInstall(InstallPlugin):
    """Installs ``packages`` with pip. Each is a line of a requirements file, and may use ``${VARIABLE}``."""

    def __init__(
        self, packages: list[str], pip_options: list[str] | None = None, restart_workers: bool = False
    ) -> None:
        install = partial(_pip, _words(packages, "packages"), _words(pip_options or [], "pip_options"))
        super().__init__(install, restart_workers)


class CondaInstall(InstallPlugin):
    """Installs ``packages`` with conda, in each executor's environment unless the options name one."""

    def __init__(
        self, packages: list[str], conda_options: list[str] | None = None, restart_workers: bool = False
    ) -> None:
        install = partial(_conda, _words(packages, "packages"), _words(conda_options or [], "conda_options"))
        super().__init__(install, restart_workers)


class _InstallOnWorkers(WorkerPlugin):
    def __init__(self, install: Callable[[], None]) -> None:
        self._install = install

    def setup(self, worker: Any) -> None:
        with worker._executor.client().as_current(), Lock(("whimbrel-install", os.uname().nodename)):
            self._install()
        importlib.invalidate_caches()


def _words(words: Iterable[str], name: str) -> list[str]:
    if isinstance(words, str):
        raise TypeError(f"{name} must be a list\nhint: write {name}=[{words!r}]")
    return list(map(os.fspath, words))


def _pip(packages: list[str], options: list[str]) -> None:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".txt") as requirements:
        print(*packages, sep="\n", file=requirements, flush=True)
        _run("pip", [sys.executable, "-m", "pip", "install", *options, "--requirement", requirements.name])


def _conda(packages: list[str], options: list[str]) -> None:
    if (conda := os.environ.get("CONDA_EXE") or shutil.which("conda")) is None:
        raise RuntimeError(
            "conda install failed because conda could not be found\nhint: put it on PATH, or set CONDA_EXE"
        )
    named = any(option.partition("=")[0] in ("-n", "--name", "-p", "--prefix") for option in options)
    environment = [] if named else ["--prefix", sys.prefix]
    _run("conda", [conda, "install", "--yes", *environment, *options, *packages])


def _run(tool: str, command: list[str]) -> None:
    ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if ended.returncode:
        raise RuntimeError(f"{tool} install failed with '{(ended.stderr or ended.stdout).strip()}'")

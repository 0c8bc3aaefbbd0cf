"""Putting code on the cluster outside tasks: plugins, uploads, and calls on the scheduler's host."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from whimbrel import _core
from whimbrel._client.workers import Workers
from whimbrel._options import seconds
from whimbrel._steps import Steps

if TYPE_CHECKING:
    from whimbrel._client import Client
    from whimbrel._plugins import SchedulerPlugin, UploadFile, WorkerPlugin
    from whimbrel._pool import ClientExecutor

_Statuses = dict[str, dict[str, Any]]


class Extending(Workers):
    def run_on_scheduler(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls ``function`` on the scheduler's host, in a Python process that starts on first use.

        A parameter named ``dask_scheduler`` is given a proxy with the scheduler's ``address``,
        ``workers`` and ``tasks``, and attributes set on it stay for later calls. A coroutine function
        is awaited, or with ``wait=False`` only started.

        >>> client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.workers) > 0)
        True
        """
        from whimbrel._executor.calls import encode_call

        asynchronous, wait = kwargs.pop("asynchronous", None), kwargs.pop("wait", True)
        timeout = seconds(kwargs.pop("callback_timeout", None), "callback_timeout")
        return self._run(self._on_scheduler(encode_call(function, args, kwargs, wait)), asynchronous, timeout)

    def register_plugin(self, plugin: WorkerPlugin | SchedulerPlugin, name: str | None = None) -> Any:
        """Sets a plugin up on the scheduler, or on every worker, present or to come.

        ``name`` defaults to the plugin's attribute of that name, or else to a fresh one. For a worker
        plugin it returns a status by address, or raises what ``setup`` raised on any worker.
        """
        from whimbrel import _plugins
        from whimbrel._executor.plugins import add_to_scheduler

        name = _plugins.name_of(plugin) if name is None else name
        if isinstance(plugin, _plugins.SchedulerPlugin):
            _plugins.check(plugin, _plugins.SchedulerPlugin)
            return self._run(self._on_scheduler(_call(add_to_scheduler, name, plugin)))
        _plugins.check(plugin, _plugins.WorkerPlugin)
        return self._run(self._on_workers(plugin, name))

    def register_worker_plugin(
        self, plugin: WorkerPlugin, name: str | None = None, nanny: bool | None = None
    ) -> Any:
        """The older name of ``register_plugin``."""
        _refuse_nanny("register_worker_plugin", nanny)
        warnings.warn("register_worker_plugin is now register_plugin", DeprecationWarning, stacklevel=2)
        return self.register_plugin(plugin, name)

    def register_scheduler_plugin(self, plugin: SchedulerPlugin, name: str | None = None) -> Any:
        """The older name of ``register_plugin``."""
        warnings.warn("register_scheduler_plugin is now register_plugin", DeprecationWarning, stacklevel=2)
        return self.register_plugin(plugin, name)

    def register_worker_callbacks(self, setup: Callable[..., Any] | None = None) -> Any:
        """Calls ``setup`` in every executor, present or to come. It may take ``dask_worker``."""
        from whimbrel._plugins import SetupCallback

        if not callable(setup):
            raise TypeError(f"setup={setup!r} must be callable")
        return self.register_plugin(SetupCallback(setup))

    def unregister_worker_plugin(self, name: str, nanny: bool | None = None) -> Any:
        """Tears the plugin down on every worker, and sets it up on no more."""
        from whimbrel._executor.plugins import tear_down

        _refuse_nanny("unregister_worker_plugin", nanny)

        def steps() -> Steps[_Statuses]:
            if name not in (yield from self._preparations()):
                raise ValueError(f"The worker plugin {name} does not exist")
            # Removing it would tear it down too, but only log an error.
            try:
                workers = yield from self._call_each((yield from self._python_workers()), tear_down, name)
            except Exception:
                yield from self._unprepare(name)
                raise
            yield from self._unprepare(name)
            return _statuses(dict.fromkeys(workers))

        return self._run(steps())

    def unregister_scheduler_plugin(self, name: str) -> Any:
        """Stops calling the plugin."""
        from whimbrel._executor.plugins import remove_from_scheduler

        return self._run(self._on_scheduler(_call(remove_from_scheduler, name)))

    def upload_file(self, filename: str | os.PathLike[str], load: bool = True) -> Any:
        """Puts a file in the ``local_directory`` of every worker, present or to come.

        With ``load``, a ``.py``, ``.zip`` or ``.egg`` file is imported, and later tasks run its code in
        place of an earlier upload's. This client's calls on the scheduler find it too.
        """
        from whimbrel._plugins import UploadFile

        upload = self._unsent_uploads[os.path.basename(filename)] = UploadFile(filename, load)
        return self.register_plugin(upload)

    def get_executor(self, **kwargs: Any) -> ClientExecutor:
        """A ``concurrent.futures.Executor`` whose tasks run on the cluster.

        ``kwargs`` are ``pure``, ``workers``, ``resources``, ``allow_other_workers`` and ``retries``.

        >>> with client.get_executor() as pool:
        ...     list(pool.map(abs, [-1, -2]))
        [1, 2]
        """
        from whimbrel._pool import ClientExecutor

        return ClientExecutor(cast("Client", self), **kwargs)

    @property
    def _unsent_uploads(self) -> dict[str, UploadFile]:
        """They go with the next call on the scheduler, so that an upload starts no process there."""
        return cast("dict[str, UploadFile]", self.__dict__.setdefault("_uploads", {}))

    def _on_scheduler(self, payload: bytes) -> Steps[Any]:
        from whimbrel._plugins import upload_to_scheduler

        def call(payload: bytes) -> Steps[Any]:
            [(value, error)] = yield self._connection.call([self._connection.scheduler_contact], payload)
            if error is not None:
                raise error
            return _core.loads(value)

        for name in list(self._unsent_uploads):
            if (upload := self._unsent_uploads.pop(name, None)) is not None:
                try:
                    yield from call(_call(upload_to_scheduler, upload))
                except Exception as error:
                    # The host may lack what the file imports, and this call may not need the file.
                    warnings.warn(f"the scheduler could not load {name}: {error!r}", stacklevel=2)
        return (yield from call(payload))

    def _on_workers(self, plugin: WorkerPlugin, name: str) -> Steps[_Statuses]:
        from whimbrel._executor.plugins import set_up, tear_down
        from whimbrel._plugins import UploadDirectory, upload_to_scheduler

        if isinstance(plugin, UploadDirectory) and plugin.mode != "workers":
            yield from self._on_scheduler(_call(upload_to_scheduler, plugin))
            if plugin.mode == "scheduler":
                return {}
        if plugin.idempotent and name in (yield from self._preparations()):
            return {}
        return _statuses(
            (yield from self._prepare(name, _call(set_up, name, plugin), _call(tear_down, name)))
        )


def _call(function: Callable[..., Any], *args: object) -> bytes:
    from whimbrel._executor.calls import encode_call

    return encode_call(function, args, {})


def _statuses(errors: dict[str, BaseException | None]) -> _Statuses:
    for error in errors.values():
        if error is not None:
            raise error
    return {address: {"status": "OK"} for address in errors}


def _refuse_nanny(method: str, nanny: bool | None) -> None:
    if nanny:
        raise NotImplementedError(
            f"{method}(nanny=True) is not supported: the process that owns an executor is Rust"
        )

"""The methods of Dask's ``Client`` that belong to no other job."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

from whimbrel import _core
from whimbrel._client.workers import Workers
from whimbrel._compat import hooks
from whimbrel._coordination.client import Coordinating
from whimbrel._future import Future
from whimbrel._steps import Steps

if TYPE_CHECKING:
    from whimbrel._client import Client
    from whimbrel._compat.names import Loop

# Closing waits this long for executors to stop forwarding their logs.
_DETACH_PATIENCE_S = 1.0


class Compatible(Workers, Coordinating):
    @property
    def loop(self) -> Loop:
        """The event loop on which the client is asynchronous. A blocking client starts one for this."""
        from whimbrel._compat.names import Loop

        loop = self._event_loop()
        if (found := self.__dict__.get("_loop_view")) is None or found.asyncio_loop is not loop:
            found = self.__dict__["_loop_view"] = Loop(loop)
        return cast("Loop", found)

    def get_versions(self, check: bool = False, packages: Iterable[str] | None = None) -> Any:
        """The versions of Python and of the main packages, and of ``packages``, here and on each worker.

        With ``check``, a difference raises ``ValueError``. The scheduler needs no Python package.
        """
        from whimbrel._compat.versions import describe_process
        from whimbrel._executor.calls import encode_call
        from whimbrel._executor.versions import describe_mismatch

        names = list(packages or ())

        def steps() -> Steps[dict[str, Any]]:
            chosen = [info for info in (yield from self._workers()) if info["runs_python"]]
            payload = encode_call(describe_process, [names], {})
            outcomes = yield self._connection.call([info["contact"] for info in chosen], payload)
            workers = {}
            for info, (value, error) in zip(chosen, outcomes, strict=True):
                if error is not None:
                    raise error
                workers[info["address"]] = _core.loads(value)
            own = describe_process(names)
            if check:
                theirs = {address: found["packages"] for address, found in workers.items()}
                if mismatch := describe_mismatch({info["address"]: info["versions"] for info in chosen}):
                    raise ValueError(mismatch)
                for name in names:
                    if odd := [at for at, found in theirs.items() if found[name] != own["packages"][name]]:
                        raise ValueError(f"{name} is {own['packages'][name]} here, and not on {odd}")
            return {"scheduler": {"host": {}, "packages": {}}, "workers": workers, "client": own}

        return self._run(steps())

    def write_scheduler_file(self, scheduler_file: str | os.PathLike[str]) -> None:
        """Writes a file, for its owner alone, by which clients and workers can find the scheduler."""
        import json
        import tempfile

        if self.scheduler_file:
            raise ValueError("Scheduler file already set")
        contents = json.dumps({"address": self._address, "dashboard_link": self.dashboard_link}, indent=2)
        descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(os.path.abspath(scheduler_file)))
        try:
            with open(descriptor, "w") as file:
                file.write(contents)
            os.replace(draft, scheduler_file)
        except BaseException:
            os.unlink(draft)
            raise
        self.scheduler_file = scheduler_file

    def normalize_collection(self, collection: Any) -> Any:
        """An equal Dask collection, with futures in place of the tasks that the cluster has already."""
        from dask.optimization import cull

        graph = dict(collection.__dask_graph__())
        known = self._connection.tasks(list(graph)).wait()
        client = cast("Client", self)
        keys = [task["key"] for task in known if task["status"] != "released"]
        futures: dict[Any, Future[Any]] = {key: Future(key, client) for key in keys}
        if not futures:
            return collection
        rebuild, arguments = collection.__dask_postpersist__()
        # A dataframe is rebuilt from the results of its optimised form, and has nothing else to replace.
        if hasattr(collection, "expr") and not hasattr(collection, "chunks"):
            return client.persist(collection)
        return rebuild(cull(graph | futures, collection.__dask_keys__())[0], *arguments)

    def forward_logging(self, logger_name: str | None = None, level: int | str = 0) -> Any:
        """Has the logger of that name here handle what it gets in executors, from ``level`` up.

        Each record gains ``worker``, an address. The logger's own level there still applies.
        """
        from whimbrel._compat import logs
        from whimbrel._executor.calls import encode_call

        topic = self._log_topic(logger_name)
        attach = encode_call(logs.attach, [logger_name, topic, level, logs.this_process()], {})
        self.subscribe_topic(topic, logs.deliver)

        def steps() -> Steps[None]:
            errors = yield from self._prepare(
                topic, attach, encode_call(logs.detach, [logger_name, topic], {})
            )
            for error in filter(None, errors.values()):
                raise error

        return self._run(steps())

    def unforward_logging(self, logger_name: str | None = None) -> Any:
        """Ends what ``forward_logging`` began."""
        topic = self._log_topic(logger_name)

        def steps() -> Steps[None]:
            if not (yield from self._unprepare(topic)):
                raise ValueError(f"the logger {logger_name!r} is not being forwarded")
            self.unsubscribe_topic(topic)

        return self._run(steps())

    def _log_topic(self, logger_name: str | None) -> str:
        return f"forwarded-logs-{self._connection.id}-{logger_name or ''}"

    def _started(self) -> None:
        super()._started()
        # Also a client that is not the default: `scheduler=client` needs the same locks.
        hooks.claim(self._connection)

    def _closing(self) -> None:
        hooks.release(self._connection)
        for topic in [topic for topic in self._handlers if topic.startswith(self._log_topic(None))]:
            try:  # noqa: SIM105, as `contextlib` is slow to import.
                self._coordinator.call("unprepare", topic).answer().wait(_DETACH_PATIENCE_S)
            except Exception:
                pass
        super()._closing()

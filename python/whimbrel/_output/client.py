"""The client's methods for what tasks write and where they stand."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from whimbrel import _core
from whimbrel._client.extending import Extending
from whimbrel._future import Key, futures_of
from whimbrel._output.echo import STDOUT, Echo
from whimbrel._steps import Steps

if TYPE_CHECKING:
    from whimbrel._options import Workers
    from whimbrel._output.logs import Logs, TaskLog


class Inspecting(Extending):
    # An executor's client would pass it on as its own tasks' output.
    _hears_everyone = True

    def call_stack(self, futures: Any = None, keys: Iterable[Key] | None = None) -> Any:
        """The stacks of running tasks, outermost call first, by worker and key.

        It looks at ``futures`` and ``keys`` and the tasks that they wait for, or with neither at all
        tasks. One that is running no Python code has an empty stack.
        """
        from whimbrel._output.stacks import describe

        def steps() -> Steps[dict[str, dict[Key, list[str]]]]:
            named = [*(keys or ()), *(future.key for future in futures_of(futures))]
            wanted = (yield from self._with_awaited(named)) if named else None
            found: dict[str, dict[Key, list[str]]] = {}
            for worker, key, frames in (yield self._inspector.stacks(wanted)):
                found.setdefault(worker, {})[key] = list(map(describe, frames))
            return found

        return self._run(steps())

    def profile(
        self,
        key: str | None = None,
        start: float | None = None,
        stop: float | None = None,
        workers: Workers = None,
        merge_workers: bool = True,
        plot: bool | str = False,
        filename: str | os.PathLike[str] | None = None,
        server: bool = False,
        scheduler: bool = False,
    ) -> Any:
        """Where Python tasks have spent their time: a tree of calls, with a count for each 10 ms.

        ``key`` picks the tasks of one function name, and ``start`` and ``stop`` a period, as
        ``time.time()`` gives them. With ``plot`` it returns the tree and a flame graph, which
        ``filename`` saves as a page.
        """
        from whimbrel._output.flame import FlameGraph
        from whimbrel._output.stacks import tree

        if server or scheduler:
            raise NotImplementedError(
                f"profile({'server' if server else 'scheduler'}=True) is not supported by Whimbrel\n"
                "hint: schedulers and workers run no Python of their own; use perf"
            )
        if plot == "save" and not filename:
            filename = "dask-profile.html"
        if (plot or filename) and not merge_workers:
            raise ValueError("a plot needs merge_workers=True")

        def steps() -> Steps[Any]:
            infos = yield from self._workers(workers)
            answers = yield self._inspector.profiles([info["contact"] for info in infos], start, stop)
            samples = {
                info["address"]: [sample for sample in answer if key is None or sample[0] == key]
                for info, answer in zip(infos, answers, strict=True)
                if answer is not None
            }
            if not merge_workers:
                return {address: tree(each) for address, each in samples.items()}
            merged = tree(sample for each in samples.values() for sample in each)
            if filename:
                FlameGraph(merged).save(os.fspath(filename))
            return (merged, FlameGraph(merged)) if plot or filename else merged

        return self._run(steps())

    def get_scheduler_logs(self, n: int | None = None) -> Any:
        """The level and text of the last ``n`` lines of the scheduler's own log, newest first."""
        return self._run(self._scheduler_log(n))

    def get_worker_logs(self, n: int | None = None, workers: Workers = None, nanny: bool = False) -> Any:
        """The same of each worker, by its address. A worker is its own nanny, so both have one log."""
        return self._run(self._worker_logs(n, workers))

    @property
    def _inspector(self) -> _core.Inspector:
        return _core.Inspector(self._connection)

    def _with_awaited(self, keys: list[Key]) -> Steps[list[Key]]:
        found, seen = [], set(keys)
        while keys:
            under_way = [t for t in (yield self._connection.tasks(keys)) if t["status"] in _UNDER_WAY]
            found += [task["key"] for task in under_way if task["status"] == "processing"]
            keys = list({key for task in under_way for key in task["inputs"]} - seen)
            seen.update(keys)
        return found

    def _task_log(self, key: Key) -> Steps[TaskLog]:
        from whimbrel._output.logs import task_log

        return task_log((yield self._inspector.logs(key)))

    def _scheduler_log(self, n: int | None) -> Steps[list[tuple[str, str]]]:
        from whimbrel._output.logs import newest_first

        return newest_first((yield self._inspector.scheduler_log()), "scheduler", n)

    def _worker_logs(self, n: int | None, workers: Workers) -> Steps[dict[str, list[tuple[str, str]]]]:
        from whimbrel._output.logs import newest_first

        infos = yield from self._workers(workers)
        logs = {}
        answers = yield self._inspector.worker_logs([info["contact"] for info in infos])
        for info, lines in zip(infos, answers, strict=True):
            if lines is None:
                raise OSError(f"the worker at {info['address']} does not answer")
            logs[info["address"]] = newest_first(lines, "worker", n)
        return logs

    def _cluster_logs(self, cluster: bool, scheduler: bool, workers: Any) -> Steps[Logs]:
        from whimbrel._output.logs import Log, Logs

        found: dict[str, list[tuple[str, str]]] = {"Cluster": []} if cluster else {}
        if scheduler:
            found["Scheduler"] = yield from self._scheduler_log(None)
        if workers:
            found |= yield from self._worker_logs(None, None if workers is True else workers)
        return Logs({name: Log("\n".join(text for _, text in lines)) for name, lines in found.items()})

    def _started(self) -> None:
        super()._started()
        self._echo = Echo(self._connection, self._hears_everyone and not _core.captures_output(STDOUT))

    def _closing(self) -> None:
        try:
            if self._echo is not None:
                self._echo.close()
        finally:
            super()._closing()


_UNDER_WAY = ("waiting", "processing")

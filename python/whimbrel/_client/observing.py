"""The client's methods for looking at a cluster: its versions, its state and its hardware."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, Literal

from whimbrel._client.extending import Extending
from whimbrel._steps import Steps

if TYPE_CHECKING:
    from whimbrel._core import _WorkerInfo


class Observing(Extending):
    def get_versions(self, check: bool = False, packages: Iterable[str] | None = None) -> Any:
        """The versions of Python and of the main packages, and of ``packages``, here and on each worker.

        With ``check``, a difference raises ``ValueError``. The scheduler needs no Python package.
        """
        from whimbrel._compat.versions import describe_process
        from whimbrel._executor.versions import describe_mismatch

        names = list(packages or ())

        def steps() -> Steps[dict[str, Any]]:
            chosen = yield from self._python_workers()
            workers = yield from self._call_each(chosen, describe_process, names)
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

    def dump_cluster_state(
        self,
        filename: str | os.PathLike[str] = "dask-cluster-dump",
        write_from_scheduler: bool | None = None,
        exclude: Collection[str] = (),
        format: Literal["msgpack", "yaml"] = "msgpack",
        **storage_options: Any,
    ) -> Any:
        """Writes what the scheduler knows of workers and tasks, without the attributes in ``exclude``.

        ``filename`` gains ``.msgpack.gz`` or ``.yaml``. A URL is opened with fsspec and
        ``storage_options``, by default on the scheduler's host. No worker is asked, so one that is
        stuck holds nothing up.
        """
        from whimbrel._compat import dump
        from whimbrel._executor.calls import encode_call

        if format not in dump.FORMATS:
            raise ValueError(f"format={format!r} must be 'msgpack' or 'yaml'")
        url, excluded = os.fspath(filename), {exclude} if isinstance(exclude, str) else set(exclude)

        def steps(asynchronous: bool) -> Steps[None]:
            identity, infos = (yield from self._identity(0)), (yield from self._workers())
            state = dump.describe(identity, infos, (yield self._connection.tasks(None)), excluded)
            arguments = state, url, format, storage_options
            if "://" in url if write_from_scheduler is None else write_from_scheduler:
                yield from self._on_scheduler(encode_call(dump.write, arguments, {}))
            elif asynchronous:
                import asyncio

                yield asyncio.to_thread(dump.write, *arguments)
            else:
                dump.write(*arguments)

        return self._run(steps(self.asynchronous))

    def benchmark_hardware(self) -> Any:
        """The workers' mean bytes a second under "disk", "memory" and "network", each by size.

        It takes about 12 seconds. The network is measured between random pairs of executors.
        """
        import random

        from whimbrel._compat import hardware

        def measure(kind: str, infos: list[_WorkerInfo], *more: object) -> Steps[dict[str, float]]:
            answers = yield from self._call_each(infos, getattr(hardware, kind), *hardware.PLANS[kind], *more)
            means: dict[str, float] = {}
            for rates in answers.values():
                for size, rate in rates.items():
                    means[size] = means.get(size, 0) + rate / len(infos)
            return means

        def steps() -> Steps[dict[str, dict[str, float]]]:
            infos = yield from self._python_workers()
            # Workers that joined one after another tend to share a host.
            random.Random().shuffle(infos)
            pairs = list(zip(infos[::2], infos[1::2], strict=False))
            partners = {sender["address"]: partner["address"] for sender, partner in pairs}
            return {
                "disk": (yield from measure("disk", infos)),
                "memory": (yield from measure("memory", infos)),
                "network": (yield from measure("network", [sender for sender, _ in pairs], partners)),
            }

        return self._run(steps())

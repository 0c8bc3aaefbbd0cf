"""What every kind of cluster does alike: waiting, closing, and turning a wish into a size."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import whimbrel
from whimbrel import _core
from whimbrel._cluster.service import Handle, Service
from whimbrel._options import seconds, size_bytes, whole_number
from whimbrel._steps import Done

if TYPE_CHECKING:
    from whimbrel import Adaptive, Client
    from whimbrel._loops import Loop


class GroupShape(NamedTuple):
    """What is started at a time: a local worker, a host's workers, or a job's. Unknown parts are None."""

    workers: int
    cores: int | None
    memory_bytes: int | None


class Cluster(Service[Handle]):
    name: str
    asynchronous: bool
    security: Any = None
    _adaptive: Adaptive | None = None
    _most_groups = sys.maxsize
    _loop: Loop | None = None
    _owns_loop = False

    @property
    def scheduler_address(self) -> str:
        raise NotImplementedError

    @property
    def dashboard_link(self) -> str:
        raise NotImplementedError

    @property
    def _local_address(self) -> str:
        return self.scheduler_address

    def _group_shape(self) -> GroupShape:
        raise NotImplementedError

    def _resize(self, sizing: _core.Sizing) -> None:
        raise NotImplementedError

    def _hold_size(self) -> None:
        """Stops adapting."""
        raise NotImplementedError

    def _groups_for(self, n: int = 0, memory: str | int | None = None, cores: int | None = None) -> int:
        """The fewest groups that have all of these."""
        shape = self._group_shape()
        groups = math.ceil(whole_number(n, "n", 0) / shape.workers)
        if memory is not None:
            if shape.memory_bytes is None:
                raise ValueError("to scale by memory, the workers need a memory_limit")
            groups = max(groups, math.ceil(size_bytes(memory, "memory") / shape.memory_bytes))
        if cores is not None:
            if shape.cores is None:
                raise ValueError("to scale by cores, the workers need nthreads")
            groups = max(groups, math.ceil(cores / shape.cores))
        if groups > self._most_groups:
            raise ValueError(
                f"that needs {groups} hosts for workers, and the cluster has {self._most_groups}\n"
                "hint: name a host twice to use it twice"
            )
        return groups

    def adapt(
        self,
        Adaptive: type[Adaptive] | None = None,
        minimum: int | None = 0,
        maximum: float | None = math.inf,
        minimum_cores: int | None = None,
        maximum_cores: int | None = None,
        minimum_memory: str | None = None,
        maximum_memory: str | None = None,
        **kwargs: Any,
    ) -> Adaptive:
        """Lets the size follow the work, within these bounds, until ``scale`` is called. See ``Adaptive``."""
        shape = self._group_shape()
        if minimum_cores is not None or minimum_memory is not None:
            minimum = shape.workers * self._groups_for(minimum or 0, minimum_memory, minimum_cores)
        memory_bytes = None if maximum_memory is None else size_bytes(maximum_memory, "maximum_memory")
        for name, most, each in (
            ("cores", maximum_cores, shape.cores),
            ("memory", memory_bytes, shape.memory_bytes),
        ):
            if most is not None:
                if each is None:
                    raise ValueError(f"maximum_{name} needs workers whose {name} are given")
                maximum = min(math.inf if maximum is None else maximum, shape.workers * (most // each))
        return (Adaptive or whimbrel.Adaptive)(self, minimum=minimum, maximum=maximum, **kwargs)

    def _finish(self, operation: _core.Operation[Any], timeout: float | str | None = None) -> Any:
        timeout_s = seconds(timeout)
        if not self.asynchronous:
            return operation.wait(timeout_s)
        import asyncio

        return operation if timeout_s is None else asyncio.wait_for(operation, timeout_s)

    @property
    def loop(self) -> Loop:
        """The event loop of ``sync``: the one that was given, the running one, or else one of its own."""
        import asyncio

        from whimbrel._loops import Loop, start_loop

        if self._loop is None:
            self._owns_loop = not self.asynchronous
            self._loop = Loop(start_loop() if self._owns_loop else asyncio.get_running_loop())
        return self._loop

    def _use_loop(self, loop: Any) -> None:
        if loop is not None:
            from whimbrel._loops import Loop, unwrap

            if not unwrap(loop).is_running():
                raise ValueError("the loop of a cluster must be running\nhint: leave loop out")
            self._loop = Loop(unwrap(loop))

    @property
    def called_from_running_loop(self) -> bool:
        """Whether the cluster is asynchronous, and this thread runs an event loop."""
        asyncio = sys.modules.get("asyncio")
        return bool(self.asynchronous and asyncio and asyncio._get_running_loop())

    def sync(
        self,
        func: Callable[..., Any],
        *args: Any,
        asynchronous: bool | None = None,
        callback_timeout: float | str | None = None,
        **kwargs: Any,
    ) -> Any:
        """Runs the coroutine function to its end, or for an asynchronous cluster returns an awaitable."""
        from whimbrel import _loops

        if self.asynchronous if asynchronous is None else asynchronous:
            return _loops.timed(func, args, kwargs, callback_timeout)
        return _loops.sync(self.loop, lambda: func(*args, **kwargs), callback_timeout=callback_timeout)

    @property
    def scheduler_info(self) -> dict[str, Any]:
        """As ``Client.scheduler_info``."""
        with whimbrel.Client(self, set_as_default=False) as client:
            return client.scheduler_info()

    def get_logs(self, cluster: bool = True, scheduler: bool = True, workers: Any = True) -> Any:
        """The own logs of the scheduler and of all workers, or of those listed, newest line first."""

        def read() -> Any:
            with whimbrel.Client(self._local_address, security=self.security, set_as_default=False) as client:
                return client._run(client._cluster_logs(cluster, scheduler, workers))

        if not self.asynchronous:
            return read()
        import asyncio

        return asyncio.to_thread(read)

    def get_client(self) -> Client:
        """A client of this cluster: the current one if it is, and a new one otherwise."""
        try:
            current = whimbrel.Client.current()
        except ValueError:
            current = None
        if current is not None and current.cluster is self:
            return current
        return whimbrel.Client(self, asynchronous=self.asynchronous)

    def close(self, timeout: float | str | None = None) -> Any:
        """Ends the scheduler, the workers and their processes."""
        closing = self._closing()
        try:
            return (
                (Done() if self.asynchronous else None) if closing is None else self._finish(closing, timeout)
            )
        finally:
            if self._owns_loop and self._loop is not None:
                self._loop.add_callback(self._loop.asyncio_loop.stop)
                self._loop = None

    def __enter__(self) -> Self:
        if self.asynchronous:
            raise TypeError(f"an asynchronous {type(self).__name__} needs 'async with', not 'with'")
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _repr_html_(self) -> str | None:
        from whimbrel._html import cluster_view

        if self._started is None or self._is_closed:
            return None
        return cluster_view(f"{type(self).__name__} {self.name}", self.scheduler_info, self.dashboard_link)

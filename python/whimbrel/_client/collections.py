"""The methods of ``Client`` that take Dask's graphs and collections."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from whimbrel._client.data import _SEQUENCES, Data
from whimbrel._client.lifecycle import Lifecycle
from whimbrel._compat import hooks
from whimbrel._dask import default
from whimbrel._future import Future
from whimbrel._options import Duration, Workers
from whimbrel._slots import without_slot

if TYPE_CHECKING:
    from whimbrel._client import Client
    from whimbrel._dask.graphs import Submitter


class Collections(Data, Lifecycle):
    def get(
        self,
        dsk: Any,
        keys: Any,
        workers: Workers = None,
        allow_other_workers: bool | None = None,
        resources: Mapping[str, float] | None = None,
        sync: bool = True,
        asynchronous: bool | None = None,
        direct: bool | None = None,
        retries: int | None = None,
        priority: int = 0,
        fifo_timeout: Duration = "60s",
        actors: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Computes ``keys`` of the Dask graph ``dsk``: one key, or nested lists of keys.

        With ``sync=False`` it returns futures in place of results. The options are as in ``compute``.
        Dask and its libraries pass each scheduler the keywords of all others, such as ``num_workers``,
        so ``kwargs`` are accepted and have no effect.

        >>> client.get({"x": -1, "y": (abs, "x")}, ["x", "y"])
        [-1, 1]
        """
        submitter = self._submitter(workers, allow_other_workers, resources, retries, priority, actors)
        from whimbrel._dask.graphs import arrange

        futures = submitter.submit(dsk, keys)
        if not sync:
            return arrange(keys, futures)

        def release() -> None:
            # A traceback that outlives this call must not keep the results.
            for future in futures.values():
                future.release()

        async def gather() -> Any:
            try:
                return await self.gather(arrange(keys, futures), direct=direct, asynchronous=True)
            finally:
                release()

        if self.asynchronous if asynchronous is None else asynchronous:
            return gather()
        try:
            with without_slot():
                return self.gather(arrange(keys, futures), direct=direct, asynchronous=False)
        finally:
            release()

    def compute(
        self,
        collections: Any,
        sync: bool = False,
        optimize_graph: bool = True,
        workers: Workers = None,
        allow_other_workers: bool = False,
        resources: Mapping[str, float] | None = None,
        retries: int = 0,
        priority: int = 0,
        fifo_timeout: Duration = "60s",
        actors: Any = None,
        traverse: bool = True,
    ) -> Any:
        """Returns a future of the whole value of a Dask collection, or a list of those for several.

        What is not a collection is returned as it is. With ``traverse``, collections within nested
        containers are computed too. With ``sync`` it waits, and returns the values.

        The options are those of ``submit``, for every task that no annotation says otherwise of.
        ``actors`` is True for the outputs, or else the keys or collections that are to be actors.
        """
        submitter = self._submitter(workers, allow_other_workers, resources, retries, priority, actors)
        from whimbrel._dask.collections import compute

        is_many = isinstance(collections, _SEQUENCES)
        futures = compute(
            submitter, list(collections) if is_many else [collections], optimize_graph, traverse
        )
        result = futures if is_many else futures[0]
        if not sync:
            return result
        with without_slot():
            return self.gather(result)

    def persist(
        self,
        collections: Any,
        optimize_graph: bool = True,
        workers: Workers = None,
        allow_other_workers: bool | None = None,
        resources: Mapping[str, float] | None = None,
        retries: int | None = None,
        priority: int = 0,
        fifo_timeout: Duration = "60s",
        actors: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Starts computing a Dask collection, or several, and returns equal ones made of futures.

        Their blocks stay on the cluster for as long as they, or collections made from them, exist.
        The options are as in ``compute``, and ``kwargs`` as in ``get``.
        """
        submitter = self._submitter(workers, allow_other_workers, resources, retries, priority, actors)
        from whimbrel._dask.collections import persist

        if isinstance(collections, _SEQUENCES):
            return persist(submitter, list(collections), optimize_graph)
        return persist(submitter, [collections], optimize_graph)[0]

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

    @contextlib.contextmanager
    def as_current(self) -> Iterator[None]:
        """Makes this the client that is meant, in this thread or task, where none is named.

        Dask's collections use it too.
        """
        default.claim(owner := object())
        try:
            with super().as_current():
                yield
        finally:
            default.release(owner)

    def _submitter(
        self,
        workers: Workers,
        allow_other_workers: bool | None,
        resources: Mapping[str, float] | None,
        retries: int | None,
        priority: int,
        actors: Any,
    ) -> Submitter:
        from whimbrel._dask.version import require_supported_dask

        require_supported_dask()
        from whimbrel._dask.graphs import Submitter

        options = {
            "workers": workers,
            "allow_other_workers": allow_other_workers,
            "resources": resources,
            "retries": retries,
            "priority": priority,
        }
        return Submitter(self._connection, options, actors)

    def _started(self) -> None:
        super()._started()
        # Also a client that is not the default: `scheduler=client` needs the same locks.
        hooks.claim(self._connection)
        if self._set_as_default:
            default.claim(self)

    def _closing(self) -> None:
        default.release(self)
        hooks.release(self._connection)
        super()._closing()

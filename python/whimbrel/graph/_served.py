"""A graph whose parts live on a cluster's workers."""

from __future__ import annotations

import os
import random
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import ArrayLike, NDArray

from whimbrel import _core, _current
from whimbrel.graph._arrays import Ids, array_in, as_fanout, as_ids, as_seed, ids_in
from whimbrel.graph._book import Book

if TYPE_CHECKING:
    from whimbrel._client import Client

# Where draws that are given no seed get one. Inside a loader's `collate_fn`, the loader's seed settles it.
draws: ContextVar[random.Random] = ContextVar("whimbrel_graph_draws", default=random.SystemRandom())  # noqa: B039
# What this process serves. Being here keeps a graph open while only tasks refer to it.
_open: dict[Served, Client] = {}


def serve(client: Client, folder: str | os.PathLike[str], shared_memory: bool = True) -> Served:
    """Opens each part of a partition folder on a worker, where it takes no task slot.

    The workers must see the folder at that path. With ``shared_memory``, a reader on a part's host maps
    the part's files, and otherwise it asks the worker. The results are the same.
    """
    if not isinstance(getattr(client, "_connection", None), _core.Connection):
        raise TypeError(f"serve takes a whimbrel.Client and then a folder, not {type(client).__name__}")
    for earlier, owner in list(_open.items()):
        if owner.status == "closed":
            _open.pop(earlier, None)
    sampler = _core.GraphSampler.serve(client._connection, folder, bool(shared_memory))
    served = Served(client.scheduler.address, sampler.ticket())
    served._samplers[os.getpid()], served._server_pid, _open[served] = sampler, os.getpid(), client
    return served


class Served:
    """What ``graph.serve`` returns. It can be passed to tasks and ranks, and used from any thread."""

    def __init__(self, scheduler: str, ticket: bytes) -> None:
        self._scheduler, self._ticket = scheduler, ticket
        # By process, since a forked child cannot use its parent's.
        self._samplers: dict[int, _core.GraphSampler] = {}
        self._server_pid: int | None = None

    @property
    def _sampler(self) -> _core.GraphSampler:
        if (sampler := self._samplers.get(os.getpid())) is None:
            # A worker may know the scheduler by another address than the client that serves does.
            client = _current.get_client(None if _current._running_worker() else self._scheduler)
            sampler = self._samplers[os.getpid()] = _core.GraphSampler.attach(
                client._connection, self._ticket
            )
        return sampler

    @cached_property
    def book(self) -> Book:
        return Book(self._sampler.book())

    @property
    def workers(self) -> list[str]:
        """The address of the worker that has each part."""
        if self._server_pid != os.getpid():
            raise RuntimeError(
                "only the object that graph.serve returned knows its workers, and no copy of it"
            )
        return self._sampler.workers()

    def sample_neighbors(
        self, nodes: ArrayLike, fanout: int, replace: bool = True, *, seed: int | None = None
    ) -> tuple[Ids, Ids]:
        """Draws ``fanout`` in-edges of each node, or all for -1, and returns their sources and destinations.

        The edges are in the order of ``nodes``. Without ``replace``, a node with fewer gives all that it has.
        """
        key = draws.get().getrandbits(64) if seed is None else as_seed(seed)
        src, dst = self._sampler.sample_neighbors(
            as_ids(nodes, "nodes"), as_fanout(fanout), bool(replace), key
        )
        return ids_in(src), ids_in(dst)

    def node_data(self, name: str, nodes: ArrayLike) -> NDArray[Any]:
        """The node data of that name, with one row for each of ``nodes``."""
        return array_in(*self._sampler.node_data(name, as_ids(nodes, "nodes")))

    def close(self) -> None:
        """Returns once the workers have freed the parts. Closing a copy, as in a task, does nothing."""
        if self._server_pid == os.getpid():
            self._sampler.close()
            _open.pop(self, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Served, (self._scheduler, self._ticket)

    def __repr__(self) -> str:
        return f"<Served graph on {self._scheduler}>"

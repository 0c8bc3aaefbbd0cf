"""Batches of a served graph, epoch after epoch."""

from __future__ import annotations

import contextvars
import itertools
import os
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from whimbrel import _core, _interruptible
from whimbrel.graph._arrays import Ids, array_in, as_count, as_fanout, as_ids, as_seed, ids_in
from whimbrel.graph._batch import Batch, Block
from whimbrel.graph._served import Served, draws

_BATCHES_AHEAD_PER_WORKER = 2


class Loader:
    """Yields a ``Batch`` for each ``batch_size`` seeds. Each iteration is a new epoch.

    ``fanouts`` list the input layer first, so the seeds draw with the last; -1 takes all in-edges.
    ``workers`` threads each sample at most two batches ahead. ``seed`` settles every batch, whatever
    their number.

    ``collate_fn(seeds)`` takes the place of the built-in sampling, and so of ``fanouts`` and ``replace``.
    What it returns is the batch.

    In a gang, each rank takes an even share of the seeds, and all get the same number of batches.
    ``share=(rank, size)`` chooses the share instead, so ``(0, 1)`` is all of them.
    """

    def __init__(
        self,
        served: Served,
        seeds: ArrayLike,
        fanouts: Iterable[int] | None = None,
        batch_size: int = 32,
        replace: bool = True,
        shuffle: bool = True,
        drop_last: bool = False,
        workers: int = 4,
        seed: int | None = None,
        collate_fn: Callable[[Ids], Any] | None = None,
        *,
        share: tuple[int, int] | None = None,
    ) -> None:
        if not isinstance(served, Served):
            raise TypeError(f"Loader takes what graph.serve returns, not {type(served).__name__}")
        if not isinstance(fanouts, Iterable) and (fanouts is not None or collate_fn is None):
            raise TypeError(f"fanouts must be a list with one number for each layer, not {fanouts!r}")
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"collate_fn must be a function, not {collate_fn!r}")
        rank, size = _own_share() if share is None else share
        self._collate_fn, self._workers = collate_fn, as_count(workers, "workers")
        self._loader = _core.GraphLoader(
            served._sampler,
            as_ids(seeds, "seeds"),
            [] if fanouts is None else list(map(as_fanout, fanouts)),
            as_count(batch_size, "batch_size", least=1),
            bool(replace),
            bool(shuffle),
            bool(drop_last),
            self._workers,
            draws.get().getrandbits(64) if seed is None else as_seed(seed),
            (as_count(rank, "a share's rank"), as_count(size, "a share's size", least=1)),
        )

    def __len__(self) -> int:
        return self._loader.batches()

    def __iter__(self) -> Iterator[Any]:
        if self._collate_fn is None:
            return itertools.starmap(_batch, iter(self._loader.epoch().next, None))
        collate = partial(_collate, self._collate_fn, self._loader.schedule())
        # Each call sees its caller's context variables, whichever thread makes it.
        calls = (partial(contextvars.copy_context().run, collate, index) for index in range(len(self)))
        return _ahead(calls, self._workers) if self._workers else (call() for call in calls)

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Loader cannot be sent\nhint: send what graph.serve returned, and make the loader there"
        )


def _own_share() -> tuple[int, int]:
    # No rank of a gang can be running in a process that has not imported this module.
    if (module := sys.modules.get("whimbrel._gang.communicator")) and (spec := module.running.get()):
        return spec.rank, spec.size
    return int(os.environ.get("WHIMBREL_RANK", "0")), int(os.environ.get("WHIMBREL_SIZE", "1"))


def _batch(buffer: memoryview, layers: list[Any], node_data: dict[str, Any]) -> Batch:
    nodes = ids_in(buffer)
    blocks = [
        Block(nodes[:sources], nodes[:destinations], ids_in(index).reshape(2, -1), ids_in(ids), _arrays(data))
        for sources, destinations, index, ids, data in layers
    ]
    return Batch(blocks[-1].dst_nodes if blocks else nodes, blocks, _arrays(node_data))


def _arrays(data: dict[str, Any]) -> dict[str, Any]:
    return {name: array_in(*described) for name, described in data.items()}


def _collate(collate_fn: Callable[[Ids], Any], schedule: _core.GraphSchedule, index: int) -> Any:
    seeds, key = schedule.batch(index)
    draws.set(random.Random(key))
    return collate_fn(ids_in(seeds))


def _ahead(calls: Iterator[Callable[[], Any]], workers: int) -> Iterator[Any]:
    pool = ThreadPoolExecutor(workers, "whimbrel-loader")
    try:
        pending = deque(map(pool.submit, itertools.islice(calls, workers * _BATCHES_AHEAD_PER_WORKER)))
        while pending:
            batch = _interruptible.result(pending.popleft())
            pending.extend(map(pool.submit, itertools.islice(calls, 1)))
            yield batch
    finally:
        pool.shutdown(wait=False, cancel_futures=True)

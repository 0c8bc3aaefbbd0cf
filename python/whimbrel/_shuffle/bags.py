"""Groups bags by an exchange, whichever method was asked for."""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from dask.bag import core
from dask.highlevelgraph import HighLevelGraph
from dask.tokenize import tokenize
from dask.utils import ensure_dict
from tlz import groupby  # type: ignore[import-untyped]

from whimbrel._shuffle import patches
from whimbrel._shuffle.exchange import exchange
from whimbrel._shuffle.foreign import is_disk_store
from whimbrel._shuffle.hashing import stable_hash
from whimbrel._shuffle.layer import TaskLayer
from whimbrel._shuffle.stages import workers_share_memory

# From each output to each key's items.
_Block = dict[int, dict[Any, list[Any]]]


@dataclasses.dataclass(frozen=True)
class Groups:
    """The cargo of a bag's items, grouped by key from the start."""

    grouper: Any
    output_count: int

    def begin(self, partition: Iterable[Any]) -> _Block:
        block: _Block = {}
        for key, items in groupby(self.grouper, partition).items():
            # Hashing a tuple spreads numbers that are all multiples of the count.
            block.setdefault(hash((stable_hash(key),)) % self.output_count, {})[key] = items
        return block

    def split(self, block: _Block, bounds: tuple[int, ...]) -> list[_Block]:
        pieces: list[_Block] = [{} for _ in bounds[1:]]
        for output, groups in block.items():
            pieces[bisect.bisect(bounds, output) - 1][output] = groups
        return pieces

    def join(self, blocks: list[_Block]) -> _Block:
        joined: _Block = {}
        for block in blocks:
            for output, groups in block.items():
                joined_groups = joined.setdefault(output, {})
                for key, items in groups.items():
                    joined_groups.setdefault(key, []).extend(items)
        return joined

    def end(self, block: _Block) -> list[tuple[Any, list[Any]]]:
        return [group for groups in block.values() for group in groups.items()]


def replace_disk_shuffles(tasks: dict[Any, Any]) -> dict[Any, Any]:
    """``tasks``, with an exchange for each group-by on disk that was set up before there was a client.

    It finds only those that have not been optimised.
    """
    stores = list(filter(is_disk_store, tasks))
    writers: dict[Any, dict[Any, Any]] = {store: {} for store in stores}
    readers: dict[Any, dict[Any, Any]] = {store: {} for store in stores}
    for key, task in tasks.items():
        if type(task) is tuple and task and task[0] is core.partition and task[4] in writers:
            writers[task[4]][key] = task
        elif type(task) is tuple and task and task[0] is core.collect and task[3] in readers:
            readers[task[3]][key] = task
    tasks = dict(tasks)
    for store in stores:
        if not (writers[store] and readers[store]):
            continue
        (name, _), (*_, barrier) = next(iter(readers[store].items()))
        if len(tasks[barrier]) - 1 != len(writers[store]):
            continue
        _, grouper, _, count, *_ = next(iter(writers[store].values()))
        inputs = [writers[store][key][2] for key in sorted(writers[store])]
        for key in (store, barrier, *writers[store]):
            del tasks[key]
        tasks |= exchange(name, Groups(grouper, count), inputs, count, range(count), None, False)
    return tasks


_dask_groupby = core.Bag.groupby
_dask_optimize = vars(core.Bag)["__dask_optimize__"]


@functools.wraps(_dask_groupby)
def _groupby(
    self: Any,
    grouper: Any,
    method: Any = None,
    npartitions: int | None = None,
    blocksize: int = 2**20,
    max_branch: int | None = None,
    shuffle: str | None = None,
) -> Any:
    if method is not None or shuffle not in (None, "disk", "p2p", "tasks"):
        # Dask has its own words for refusing these.
        return _dask_groupby(self, grouper, method, npartitions, blocksize, max_branch, shuffle)
    count = self.npartitions if npartitions is None else npartitions
    if count < 1:
        raise ValueError(f"npartitions must be at least 1, and not {count}")
    shared_memory = workers_share_memory()
    name = f"groupby-{tokenize(self, grouper, count, max_branch, shared_memory)}"
    inputs = self.__dask_keys__()
    tasks = exchange(name, Groups(grouper, count), inputs, count, range(count), max_branch, shared_memory)
    graph = HighLevelGraph.from_collections(name, TaskLayer(tasks), dependencies=[self])
    return type(self)(graph, name, count)


def _optimize(graph: Any, keys: Any, **options: Any) -> Any:
    """Fusing would hide a group-by on disk among its neighbours, so it is replaced first."""
    if any(map(is_disk_store, graph)):
        graph = replace_disk_shuffles(ensure_dict(graph))
    return _dask_optimize.__get__(None, core.Bag)(graph, keys, **options)


patches.offer(core.Bag, "groupby", _groupby)
patches.offer(core.Bag, "__dask_optimize__", staticmethod(_optimize))
patches.offer(core.Item, "__dask_optimize__", staticmethod(_optimize))

"""Lowers every shuffle of a dataframe to an exchange, whichever method was asked for."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from dask.dataframe.dask_expr._collection import FrameBase
from dask.dataframe.dask_expr._merge import Merge
from dask.dataframe.dask_expr._shuffle import DiskShuffle, Shuffle, TaskShuffle
from dask.utils import get_default_shuffle_method

from whimbrel._shuffle import patches
from whimbrel._shuffle.exchange import exchange
from whimbrel._shuffle.rows import Rows
from whimbrel._shuffle.stages import workers_share_memory

_METHODS = ("disk", "p2p", "simple", "tasks")


class StagedShuffle(TaskShuffle):  # type: ignore[misc]
    _parameters = [*TaskShuffle._parameters, "shared_memory"]  # noqa: RUF012

    def _layer(self) -> Any:
        return _make_layer(self, self.ignore_index, self.shared_memory)


def _make_layer(shuffle: Any, ignore_index: bool, shared_memory: bool) -> Any:
    return exchange(
        shuffle._name,
        Rows(shuffle.frame._meta, shuffle.partitioning_index, bool(ignore_index)),
        shuffle.frame.__dask_keys__(),
        shuffle.npartitions_out,
        shuffle._partitions,
        (shuffle.options or {}).get("max_branch"),
        shared_memory,
    )


def _method_of(asked: str | None) -> str:
    return asked or get_default_shuffle_method()


def _lower_shuffle(self: Any) -> Any:
    if (method := _method_of(self.method)) not in _METHODS:
        raise ValueError(f"the shuffle method {method!r} is not supported\nhint: leave it unset")
    return StagedShuffle(
        self.frame,
        self.partitioning_index,
        self.npartitions_out,
        self.ignore_index,
        self.options,
        self.original_partitioning_index,
        None,
        workers_share_memory(),
    )


def _disk_layer(self: Any) -> Any:
    """For a collection that was optimised before there was a client. Its index is always kept."""
    return _make_layer(self, ignore_index=False, shared_memory=False)


_dask_lower_merge = Merge._lower
_dask_shuffle = FrameBase.shuffle


def _lower_merge(self: Any) -> Any:
    if _method_of(self.shuffle_method) == "p2p":
        self = self.substitute_parameters({"shuffle_method": "tasks"})
    return _dask_lower_merge(self)


@functools.wraps(_dask_shuffle)
def _shuffle(self: Any, *args: Any, **kwargs: Any) -> Any:
    """For "p2p", Dask's method would import ``distributed`` to check the frame."""
    call = inspect.signature(_dask_shuffle).bind(self, *args, **kwargs)
    if _method_of(call.arguments.get("shuffle_method")) in _METHODS:
        call.arguments["shuffle_method"] = "tasks"
    return _dask_shuffle(*call.args, **call.kwargs)


patches.offer(Shuffle, "_lower", _lower_shuffle)
patches.offer(DiskShuffle, "_layer", _disk_layer)
patches.offer(Merge, "_lower", _lower_merge)
patches.offer(FrameBase, "shuffle", _shuffle)

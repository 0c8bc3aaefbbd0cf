"""Rechunks arrays with one task for each new block, in stages where many blocks would meet many."""

from __future__ import annotations

import functools
import importlib
import inspect
import itertools
import math
from typing import Any

import dask
import numpy as np
from dask._task_spec import Alias, Task, TaskRef
from dask.array.chunk import getitem
from dask.array.core import Array, concatenate_shaped
from dask.highlevelgraph import HighLevelGraph
from dask.tokenize import tokenize

from whimbrel._shuffle import patches
from whimbrel._shuffle.stages import BRANCH, count_stages, group, workers_share_memory

# In the package, the function of the same name hides this module.
_module: Any = importlib.import_module("dask.array.rechunk")
_package = importlib.import_module("dask.array")

Chunks = tuple[tuple[int, ...], ...]
# The start and stop of a slice along one axis.
_Span = tuple[int, int | None]


def plan(old: Chunks, new: Chunks, branch: int) -> list[Chunks]:
    """The chunks after each stage. Block counts, and so block sizes, go from old to new by equal ratios."""
    merged = math.prod(max(len(before) / len(after), 1) for before, after in zip(old, new, strict=True))
    divided = math.prod(max(len(after) / len(before), 1) for before, after in zip(old, new, strict=True))
    # Where blocks are only merged, or only divided, the edges are no more than the blocks.
    stages = count_stages(math.ceil(min(merged, divided)), branch)
    merging, dividing = _coarsen(old, new, stages), _coarsen(new, old, stages)[::-1]
    return [
        tuple(
            merging[stage][axis] if len(old[axis]) >= len(new[axis]) else dividing[stage][axis]
            for axis in range(len(old))
        )
        for stage in range(1, stages)
    ] + [new]


def _coarsen(fine: Chunks, coarse: Chunks, stages: int) -> list[Chunks]:
    """``fine``, with more of its neighbours joined at each stage on the axes where ``coarse`` has fewer."""
    levels = [fine]
    for stage in range(1, stages + 1):
        # What rounding takes from one axis goes to the next, or many short axes would all jump at once.
        owed = 1.0
        level = []
        for first, last, sizes in zip(fine, coarse, levels[-1], strict=True):
            if len(last) < len(first):
                ideal = owed * len(first) * (len(last) / len(first)) ** (stage / stages)
                count = min(max(round(ideal), len(last)), len(sizes))
                owed = ideal / count
                sizes = tuple(sum(sizes[run.start : run.stop]) for run in group(len(sizes), count))
            level.append(sizes)
        levels.append(tuple(level))
    return levels


def _plan_rechunk(
    old: Chunks, new: Chunks, itemsize: int, threshold: int | None = None, block_size_limit: Any = None
) -> list[Chunks]:
    """No stage makes blocks much larger than the old or the new ones, so there is no limit to keep."""
    return plan(old, new, max(int(threshold or BRANCH), 2))


def _compute_rechunk(array: Any, chunks: Chunks) -> Any:
    if array.size == 0:
        return _dask_compute_rechunk(array, chunks)
    # Other blocks are unpickled whole, by each task that reads them.
    in_place = workers_share_memory() and type(array._meta) is np.ndarray and not array.dtype.hasobject
    token = tokenize(array, chunks, in_place)
    name, cut_name = f"rechunk-{token}", f"rechunk-cut-{token}"
    axes = [
        [_describe_overlaps(overlaps, sizes) for overlaps in axis]
        for axis, sizes in zip(_module.old_to_new(array.chunks, chunks), array.chunks, strict=True)
    ]
    tasks: dict[Any, Any] = {}
    for index in itertools.product(*(range(len(axis)) for axis in axes)):
        key = (name, *index)
        numbers, spans = zip(*(axis[at] for axis, at in zip(axes, index, strict=True)), strict=True)
        blocks = [TaskRef((array.name, *old_index)) for old_index in itertools.product(*numbers)]
        if len(blocks) == 1 and all(span == (_WHOLE,) for span in spans):
            tasks[key] = Alias(key, blocks[0].key)
        elif len(blocks) == 1 or in_place:
            tasks[key] = Task(key, _assemble, spans, *blocks)
        else:
            # A cut runs where its block is, so that only the piece travels.
            for at, piece in enumerate(itertools.product(*spans)):
                if any(span != _WHOLE for span in piece):
                    cut_key = (cut_name, *index, at)
                    tasks[cut_key] = Task(cut_key, _cut, piece, blocks[at])
                    blocks[at] = TaskRef(cut_key)
            tasks[key] = Task(key, _join, tuple(map(len, spans)), *blocks)
    return Array(HighLevelGraph.from_collections(name, tasks, dependencies=[array]), name, chunks, meta=array)


_WHOLE: _Span = (0, None)


def _describe_overlaps(
    overlaps: list[tuple[int, slice]], sizes: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[_Span, ...]]:
    """The old chunks that make one new chunk along an axis, and the span of each."""
    spans = [
        (int(part.start), None if part.stop in (None, sizes[number]) else int(part.stop))
        for number, part in overlaps
    ]
    return tuple(number for number, _ in overlaps), tuple(spans)


def _cut(spans: tuple[_Span, ...], block: Any) -> Any:
    return block[tuple(itertools.starmap(slice, spans))]


def _join(shape: tuple[int, ...], *pieces: Any) -> Any:
    return concatenate_shaped(list(pieces), shape)


def _assemble(spans: tuple[tuple[_Span, ...], ...], *blocks: Any) -> Any:
    if len(blocks) == 1:
        # Unlike a view, this does not keep a much larger block alive.
        return getitem(blocks[0], tuple(slice(*span) for (span,) in spans))
    return _join(tuple(map(len, spans)), *map(_cut, itertools.product(*spans), blocks))


_dask_rechunk = _module.rechunk
_dask_compute_rechunk = _module._compute_rechunk


def _choose_method(*args: Any, **kwargs: Any) -> Any:
    method = dask.config.get("array.rechunk.method", None)
    return "tasks" if method in (None, "p2p") else method


@functools.wraps(_dask_rechunk)
def _rechunk(*args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(_dask_rechunk).bind(*args, **kwargs)
    if call.arguments.get("method") == "p2p":
        call.arguments["method"] = "tasks"
    return _dask_rechunk(*call.args, **call.kwargs)


patches.offer(_module, "plan_rechunk", _plan_rechunk)
patches.offer(_module, "_compute_rechunk", _compute_rechunk)
patches.offer(_module, "_choose_rechunk_method", _choose_method)
patches.offer(_module, "rechunk", _rechunk)
if vars(_package).get("rechunk") is _dask_rechunk:
    patches.offer(_package, "rechunk", _rechunk)

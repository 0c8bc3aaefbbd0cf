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
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph
from dask.tokenize import tokenize

from whimbrel._shuffle import blocks, patches
from whimbrel._shuffle.blocks import WHOLE, Span
from whimbrel._shuffle.layer import TaskLayer
from whimbrel._shuffle.stages import BRANCH, count_stages, group, workers_share_memory

# In the package, the function of the same name hides this module.
_module: Any = importlib.import_module("dask.array.rechunk")
_package = importlib.import_module("dask.array")

Chunks = tuple[tuple[int, ...], ...]
# The old chunks that make one new chunk along an axis, and the span of each.
_Overlaps = tuple[tuple[int, ...], tuple[Span, ...]]

# Touching one byte of a mapping makes the kernel map this many.
_MAPPED_BYTES = 64 << 10
_WIDEST_BRANCH = 128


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
    branch = BRANCH
    if workers_share_memory() and not math.isnan(block_bytes := _largest_bytes(old, itemsize)):
        # While the pieces stay large, more of them cost less than another copy of the array.
        branch = min(max(block_bytes // _MAPPED_BYTES, BRANCH), _WIDEST_BRANCH)
    return plan(old, new, max(int(threshold or branch), 2))


def _largest_bytes(chunks: Chunks, itemsize: int) -> int:
    return itemsize * math.prod(map(max, chunks))


def _compute_rechunk(array: Any, chunks: Chunks) -> Any:
    if array.size == 0:
        return _dask_compute_rechunk(array, chunks)
    # Other blocks are unpickled whole, by each task that reads them.
    in_place = workers_share_memory() and type(array._meta) is np.ndarray and not array.dtype.hasobject
    token = tokenize(array, chunks, in_place)
    name, cut_name, tile_name = (f"rechunk-{step}{token}" for step in ("", "cut-", "tile-"))
    axes = [
        [_describe_overlaps(overlaps, sizes) for overlaps in axis]
        for axis, sizes in zip(_module.old_to_new(array.chunks, chunks), array.chunks, strict=True)
    ]
    tasks: dict[Any, Any] = {}

    def add(key: Any, *call: Any) -> TaskRef:
        tasks[key] = Task(key, *call)
        return TaskRef(key)

    sources = {index: TaskRef((array.name, *index)) for index in np.ndindex(array.numblocks)}
    if are_tiled := in_place and _are_pieces_scattered(array.chunks, chunks, array.dtype.itemsize):
        grids = itertools.product(*map(_list_spans, axes, array.numblocks))
        for (index, source), grid in zip(sources.items(), grids, strict=True):
            sources[index] = add((tile_name, *index), blocks.tile, grid, source)

    for index in np.ndindex(*map(len, axes)):
        key = (name, *index)
        numbers, grid = zip(*(axis[at] for axis, at in zip(axes, index, strict=True)), strict=True)
        inputs = [sources[old_index] for old_index in itertools.product(*numbers)]
        if all(spans == (WHOLE,) for spans in grid):
            tasks[key] = Alias(key, inputs[0].key)
        elif len(inputs) == 1 and not are_tiled:
            # Unlike a plain slice, this does not keep a much larger block alive.
            add(key, getitem, inputs[0], tuple(slice(*span) for (span,) in grid))
        elif in_place:
            add(key, blocks.assemble, grid, are_tiled, *inputs)
        else:
            # A cut runs where its block is, so that only the piece travels.
            for at, spans in enumerate(itertools.product(*grid)):
                if any(span != WHOLE for span in spans):
                    inputs[at] = add((cut_name, *index, at), blocks.cut, spans, inputs[at])
            add(key, blocks.join, tuple(map(len, grid)), *inputs)
    graph = HighLevelGraph.from_collections(name, TaskLayer(tasks), dependencies=[array])
    return Array(graph, name, chunks, meta=array)


def _describe_overlaps(overlaps: list[tuple[int, slice]], sizes: tuple[int, ...]) -> _Overlaps:
    spans = [
        (int(part.start), None if part.stop in (None, sizes[number]) else int(part.stop))
        for number, part in overlaps
    ]
    return tuple(number for number, _ in overlaps), tuple(spans)


def _list_spans(axis: list[_Overlaps], old_count: int) -> list[tuple[Span, ...]]:
    """The spans that are taken from each old chunk of an axis."""
    taken: list[list[Span]] = [[] for _ in range(old_count)]
    for numbers, spans in axis:
        for number, span in zip(numbers, spans, strict=True):
            taken[number].append(span)
    return list(map(tuple, taken))


def _are_pieces_scattered(old: Chunks, new: Chunks, itemsize: int) -> bool:
    """Whether reading the pieces where they lie would map more memory than it takes to tile the blocks."""
    stretch_bytes, readers = itemsize, 1.0
    for before, after in zip(old[::-1], new[::-1], strict=True):
        if readers == 1:
            stretch_bytes *= min(max(before), max(after))
        readers *= max(len(after) / len(before), 1)
    return _largest_bytes(old, itemsize) > _MAPPED_BYTES and min(readers, _MAPPED_BYTES / stretch_bytes) > 4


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

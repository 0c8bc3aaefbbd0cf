"""What the tasks of a rechunk do with blocks of an array."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

# The start and stop of a slice along one axis.
Span = tuple[int, int | None]
# For each axis, the spans that lie side by side along it.
Grid = tuple[tuple[Span, ...], ...]

WHOLE: Span = (0, None)


def cut(spans: tuple[Span, ...], block: Any) -> Any:
    return block[tuple(itertools.starmap(slice, spans))]


def tile(grid: Grid, block: Any) -> Any:
    """The block, scrambled so that each piece of the grid is in one stretch of memory."""
    if type(block) is not np.ndarray:
        return block
    tiled = np.empty(block.shape, block.dtype)
    for spans in itertools.product(*grid):
        _cut_tile(spans, tiled)[...] = cut(spans, block)
    return tiled


def _cut_tile(spans: tuple[Span, ...], tiled: Any) -> Any:
    if type(tiled) is not np.ndarray:
        return cut(spans, tiled)
    offset, size, shape = 0, 1, []
    for (start, stop), length in zip(spans, tiled.shape, strict=True):
        offset = offset * length + start * size
        shape.append((length if stop is None else stop) - start)
        size *= shape[-1]
    return tiled.reshape(-1)[offset : offset + size].reshape(shape)


def assemble(grid: Grid, are_tiled: bool, *blocks: Any) -> Any:
    """One block from a piece of each."""
    pieces = map(_cut_tile if are_tiled else cut, itertools.product(*grid), blocks)
    return join(tuple(map(len, grid)), *pieces)


def join(counts: tuple[int, ...], *pieces: Any) -> Any:
    """One block from a grid of pieces, which has ``counts`` of them along each axis."""
    if any(type(piece) is not np.ndarray or piece.ndim != len(counts) for piece in pieces):
        from dask.array.core import concatenate_shaped

        return concatenate_shaped(list(pieces), counts)
    places = []
    for axis, count in enumerate(counts):
        step = math.prod(counts[axis + 1 :])
        ends = itertools.accumulate((piece.shape[axis] for piece in pieces[: count * step : step]), initial=0)
        places.append(list(itertools.starmap(slice, itertools.pairwise(ends))))
    block = np.empty([axis[-1].stop for axis in places], pieces[0].dtype)
    for place, piece in zip(itertools.product(*places), pieces, strict=True):
        block[place] = piece
    return block

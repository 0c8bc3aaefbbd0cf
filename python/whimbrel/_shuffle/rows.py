"""Splits and joins the rows of dataframes.

A pandas frame costs about half a millisecond to slice, pickle, load and join, however few its rows.
So a partition that is just as its collection describes it travels as a list of its columns' arrays.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import pandas as pd

# pandas keeps columns of one type together, which is quicker for a wider frame.
_MOST_COLUMNS = 32


class Rows:
    """The cargo of dataframes like ``meta``, in which ``column`` holds each row's output."""

    def __init__(self, meta: Any, column: str, ignore_index: bool) -> None:
        self._meta = meta
        self._column = column
        self._position = list(meta.columns).index(column)
        self._ignore_index = ignore_index

    def begin(self, partition: Any) -> Any:
        if not self._is_as_described(partition):
            return partition
        columns = [column for _, column in partition.items()]
        if not self._ignore_index:
            columns.append(partition.index)
        return [
            column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array for column in columns
        ]

    def split(self, block: Any, bounds: tuple[int, ...]) -> list[Any]:
        count = len(bounds) - 1
        outputs = block[self._position] if type(block) is list else block[self._column].values
        runs = np.repeat(np.arange(count, dtype=np.min_scalar_type(count)), np.diff(bounds))
        positions = np.asarray(runs, like=outputs).take(outputs.astype(np.intp) - bounds[0])
        if type(block) is not list:
            from dask.dataframe.dispatch import group_split_dispatch

            return list(
                group_split_dispatch(block, positions, count, ignore_index=self._ignore_index).values()
            )
        order = positions.argsort(kind="stable")
        ends = positions.take(order).searchsorted(np.arange(count + 1, dtype=runs.dtype)).tolist()
        arrays = [array.take(order) for array in block]
        return [[array[start:stop] for array in arrays] for start, stop in itertools.pairwise(ends)]

    def join(self, blocks: list[Any]) -> Any:
        # Empty partitions often have the wrong types.
        blocks = [block for block in blocks if len(block[0] if type(block) is list else block)] or blocks[:1]
        if all(type(block) is list for block in blocks):
            return [_concatenate(arrays) for arrays in zip(*blocks, strict=True)]
        from dask.dataframe.dispatch import concat

        return concat([self.end(block) for block in blocks], uniform=True)

    def end(self, block: Any) -> Any:
        if type(block) is not list:
            return block.reset_index(drop=True) if self._ignore_index else block
        # Without their types, pandas would guess others for arrays of objects.
        columns = (pd.Series(array, dtype=array.dtype, copy=False) for array in block[: self._meta.shape[1]])
        frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
        frame.columns = self._meta.columns.copy()
        if not self._ignore_index:
            frame.index = pd.Index(block[-1], dtype=block[-1].dtype, name=self._meta.index.name, copy=False)
        return frame

    def _is_as_described(self, frame: Any) -> bool:
        meta = self._meta
        return bool(
            type(frame) is type(meta) is pd.DataFrame
            and meta.shape[1] <= _MOST_COLUMNS
            and not frame.attrs
            and frame.columns.identical(meta.columns)
            and list(frame.dtypes) == list(meta.dtypes)
            and (self._ignore_index or _are_alike(frame.index, meta.index))
        )


def _are_alike(index: Any, other: Any) -> bool:
    return not isinstance(index, pd.MultiIndex) and index.dtype == other.dtype and index.names == other.names


def _concatenate(arrays: tuple[Any, ...]) -> Any:
    first = arrays[0]
    return np.concatenate(arrays) if isinstance(first, np.ndarray) else first._concat_same_type(arrays)

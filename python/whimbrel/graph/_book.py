"""The partition book: which part has each node."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whimbrel import _core
from whimbrel.graph._arrays import Ids, as_count, ids_in


class Book:
    """Which part has each node.

    ``owner[id]`` and ``owner[array_of_ids]`` give parts. Where the ids are 0 to n-1, ``owner`` is an
    array, and otherwise a mapping. ``nodes`` has every id in ascending order, and ``edge_cut`` counts
    the edges whose ends are in different parts.
    """

    def __init__(self, book: _core.GraphBook) -> None:
        ids, owners, self.parts, self.edge_cut = book.contents()
        self.nodes: Ids = ids_in(ids)
        self._owners = np.frombuffer(owners, np.int32)
        is_dense = self.nodes[0] == 0 and self.nodes[-1] == len(self.nodes) - 1
        self.owner: Any = self._owners if is_dense else _SparseOwners(self.nodes, self._owners)

    def nodes_of(self, part: int) -> Ids:
        """The ids of a part's own nodes, in ascending order."""
        return self.nodes[np.flatnonzero(self._owners == as_count(part, "part", most=self.parts - 1))]

    def __repr__(self) -> str:
        return f"<Book: {len(self.nodes)} nodes in {self.parts} parts, {self.edge_cut} edges cut>"


class _SparseOwners(Mapping[int, int]):
    def __init__(self, ids: Ids, owners: NDArray[np.int32]) -> None:
        self._ids, self._owners = ids, owners

    def __getitem__(self, ids: Any) -> Any:
        wanted = np.asarray(ids)
        if wanted.size and wanted.dtype.kind not in "iu":
            raise KeyError(ids)
        # Mixed with uint64, int64 would be searched as floats.
        at = self._ids.searchsorted(wanted.astype(np.int64)).clip(max=len(self._ids) - 1)
        if (unknown := self._ids[at] != wanted).any():
            raise KeyError(f"the graph has no node {wanted[unknown].flat[0]}")
        return self._owners[at] if wanted.ndim else int(self._owners[at])

    def __iter__(self) -> Iterator[int]:
        return map(int, self._ids)

    def __len__(self) -> int:
        return len(self._ids)

    def __array__(self, *args: object, **kwargs: object) -> Any:
        raise TypeError("the ids are sparse, so owner is no array\nhint: take book.owner[book.nodes]")

    def __repr__(self) -> str:
        return f"<the part of each of {len(self)} nodes, by id>"

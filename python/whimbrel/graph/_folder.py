"""A graph in memory, the folder that partitioning makes of it, and one part of that folder."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from whimbrel import _core
from whimbrel.graph._arrays import Ids, as_count, as_ids, as_seed, ids_in
from whimbrel.graph._book import Book


class Graph:
    """Directed edges from ``src[i]`` to ``dst[i]``, between nodes with any integer ids, and their data.

    ``nodes`` is the number of nodes, or their ids in the order of the rows of ``node_data``. Without it
    the nodes are 0 to n-1 if ``node_data`` has n rows and every id is among those, and otherwise the
    ids in the edges, in ascending order.
    """

    def __init__(
        self,
        src: ArrayLike,
        dst: ArrayLike,
        node_data: Mapping[str, ArrayLike] | None = None,
        edge_data: Mapping[str, ArrayLike] | None = None,
        *,
        nodes: int | ArrayLike | None = None,
    ) -> None:
        self.src, self.dst = as_ids(src, "src"), as_ids(dst, "dst")
        self.node_data, self.edge_data = _checked(node_data, "node data"), _checked(edge_data, "edge data")
        self._count = self._ids = None
        if isinstance(nodes, numbers.Integral):
            self._count = as_count(nodes, "nodes", most=2**63)
        elif nodes is not None:
            self._ids = as_ids(nodes, "nodes")
        self._node_count = self._input().check()

    def _input(self) -> _core.GraphInput:
        # The attributes may have been assigned to since they were checked.
        data = _checked(self.node_data, "node data"), _checked(self.edge_data, "edge data")
        node_data, edge_data = (
            [
                (name, array.reshape(-1).view(np.uint8), array.dtype.str, array.shape)
                for name, array in arrays.items()
            ]
            for arrays in data
        )
        src, dst = as_ids(self.src, "src"), as_ids(self.dst, "dst")
        return _core.GraphInput(src, dst, self._ids, self._count, node_data, edge_data)

    def __repr__(self) -> str:
        return f"<Graph: {self._node_count} nodes, {len(self.src)} edges>"


def _checked(data: Mapping[str, ArrayLike] | None, kind: str) -> dict[str, NDArray[Any]]:
    if data is not None and not hasattr(data, "items"):
        raise TypeError(f"{kind} must map names to arrays, and not be {type(data).__name__}")
    arrays = {}
    for name, values in () if data is None else data.items():
        if not isinstance(name, str):
            raise TypeError(f"the names of {kind} must be text, not {name!r}")
        array = arrays[name] = np.asarray(values, order="C")
        if array.dtype.kind not in "biufcmMSU":
            raise TypeError(
                f"{kind} {name!r} must be an array of numbers or fixed text, not of {array.dtype}"
            )
        if array.ndim == 0 or 0 in array.shape[1:]:
            raise ValueError(f"{kind} {name!r} must have rows with values, not the shape {array.shape}")
    return arrays


def partition(
    graph: Graph,
    folder: str | os.PathLike[str],
    parts: int,
    halo: int = 1,
    *,
    method: Literal["metis", "random"] = "metis",
    seed: int = 0,
    overwrite: bool = False,
) -> Book:
    """Splits the graph's nodes evenly, and writes the parts to ``folder``, which appears whole or not at all.

    ``halo`` is how many steps against the edges each part reaches beyond its own nodes. With
    ``overwrite``, a partition that is in the folder is replaced.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"partition takes a whimbrel.graph.Graph, not {type(graph).__name__}")
    parts, halo = as_count(parts, "parts", least=1), as_count(halo, "halo")
    return Book(graph._input().partition(folder, parts, halo, method, as_seed(seed), bool(overwrite)))


class Part:
    """One part of a partition folder, in the user's ids. ``graph.load`` makes it.

    ``node_data`` has a row for each of ``nodes``, and ``edge_data`` for each of the first ``own_edges``
    edges. Their arrays are mapped from the folder, and cannot be written to.
    """

    def __init__(self, folder: str | os.PathLike[str], part: int) -> None:
        self._source = os.path.abspath(folder), as_count(part, "part")
        self._part = _core.GraphPart(*self._source)
        self.own_edges = self._part.own_edges()
        self.node_data = {name: np.load(path, mmap_mode="r") for name, path in self._part.node_files()}
        self.edge_data = {name: np.load(path, mmap_mode="r") for name, path in self._part.edge_files()}

    @cached_property
    def book(self) -> Book:
        return Book(self._part.book())

    @cached_property
    def nodes(self) -> Ids:
        """Its own nodes, in ascending order."""
        return ids_in(self._part.nodes())

    @cached_property
    def halo_nodes(self) -> Ids:
        """The other parts' nodes that reach its own within the halo's depth, nearest first."""
        return ids_in(self._part.halo_nodes())

    @cached_property
    def _edges(self) -> list[Ids]:
        return list(map(ids_in, self._part.edges()))

    @property
    def src(self) -> Ids:
        """The sources of its own edges, which are those that end at its own nodes, and then of the halo's."""
        return self._edges[0]

    @property
    def dst(self) -> Ids:
        return self._edges[1]

    @cached_property
    def edge_ids(self) -> Ids:
        """The index of each of those edges in the graph that was partitioned."""
        return ids_in(self._part.edge_ids())

    def __reduce__(self) -> tuple[Any, ...]:
        return load, self._source

    def __repr__(self) -> str:
        return f"<Part {self._source[1]} of {self._source[0]}>"


def load(folder: str | os.PathLike[str], part: int) -> Part:
    """Opens one part of a partition folder. It needs no cluster."""
    return Part(folder, part)

"""Computes and persists Dask's collections, in time that grows no faster than their number."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator
from typing import Any

import dask
from dask._task_spec import List, Task, TaskRef
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from whimbrel._dask.graphs import (
    Annotations,
    Submitter,
    arrange,
    building_graph,
    is_worth_optimising,
    materialise,
)


def compute(submitter: Submitter, items: list[Any], optimize_graph: bool, traverse: bool) -> list[Any]:
    """``items``, with the future of its whole value in place of each collection."""

    def finalise(collections: list[Any]) -> list[Any]:
        tasks, annotations = _merge(collections, optimize_graph)
        finals = {}
        keys = []
        for collection in collections:
            if isinstance(collection, Delayed):
                keys.append(collection.key)
                continue
            function, args = collection.__dask_postcompute__()
            keys.append(key := f"finalize-{uuid.uuid4().hex}")
            finals[key] = Task(key, function, _references(collection.__dask_keys__()), *args)
        futures: list[Any] = arrange(keys, submitter.submit_tasks(tasks | finals, annotations, keys))
        return futures

    if traverse:
        nested = (list, set, tuple, dict, Iterator)
        items = [dask.delayed(item) if isinstance(item, nested) else item for item in items]
    return _replace_collections(items, finalise, _through(dask.compute, submitter, optimize_graph))


def persist(submitter: Submitter, items: list[Any], optimize_graph: bool) -> list[Any]:
    def rebuild(collections: list[Any]) -> list[Any]:
        keys = [list(flatten(collection.__dask_keys__())) for collection in collections]
        futures = submitter.submit_tasks(*_merge(collections, optimize_graph), keys)
        rebuilt = []
        for collection, own_keys in zip(collections, keys, strict=True):
            function, args = collection.__dask_postpersist__()
            rebuilt.append(function({key: futures[key] for key in own_keys}, *args))
        return rebuilt

    for item in items:
        if not dask.is_dask_collection(item):
            raise TypeError(f"persist takes Dask collections, and not a {type(item).__name__}")
    return _replace_collections(items, rebuild, _through(dask.persist, submitter, optimize_graph))


_Replace = Callable[[list[Any]], Any]


def _replace_collections(items: list[Any], of_graphs: _Replace, of_expressions: _Replace) -> list[Any]:
    positions: dict[_Replace, list[int]] = {}
    for position, item in enumerate(items):
        if dask.is_dask_collection(item):
            positions.setdefault(of_expressions if _is_expression(item) else of_graphs, []).append(position)
    items = list(items)
    with building_graph():
        for replace, group in positions.items():
            for position, replacement in zip(group, replace([items[at] for at in group]), strict=True):
                items[position] = replacement
    return items


def _is_expression(collection: Any) -> bool:
    from dask._expr import Expr

    if isinstance(collection, Delayed):
        return False
    return isinstance(getattr(collection, "expr", None), Expr) or bool(
        getattr(collection, "__dask_exprs__", tuple)()
    )


def _through(dask_function: Callable[..., Any], submitter: Submitter, optimize_graph: bool) -> _Replace:
    """Only Dask can optimise expressions and put them together again. It is given futures as results."""

    def schedule(expression: Any, keys: Any) -> Any:
        return arrange(keys, submitter.submit(expression, keys))

    return lambda collections: dask_function(
        *collections, scheduler=schedule, optimize_graph=optimize_graph, traverse=False
    )


def _merge(collections: list[Any], optimize_graph: bool) -> tuple[dict[Any, Any], Annotations]:
    """One graph for all, with those that share an optimiser optimised together."""
    groups: dict[Any, list[Any]] = {}
    for collection in collections:
        optimise = getattr(collection, "__dask_optimize__", None) if optimize_graph else None
        groups.setdefault(optimise, []).append(collection)
    graphs = []
    for optimise, group in groups.items():
        graph = HighLevelGraph.merge(*(collection.__dask_graph__() for collection in group))
        keys = [collection.__dask_keys__() for collection in group]
        graphs.append(optimise(graph, keys) if is_worth_optimising(optimise, graph) else graph)
    return materialise(graphs[0] if len(graphs) == 1 else HighLevelGraph.merge(*graphs))


def _references(keys: Any) -> Any:
    return List(*map(_references, keys)) if isinstance(keys, list) else TaskRef(keys)

"""Keeps futures in the collections that Dask makes from a persisted one.

Dask's optimisers leave only the key of a future in a graph, which would let its result be freed while
the new collection still needs it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from whimbrel import _core
from whimbrel._compat.hooks import redirect

if TYPE_CHECKING:
    from whimbrel._compat.hooks import Change

Original = Callable[..., Any]
Graph = dict[Any, Any]

# Gathers, by key, the futures that Dask takes out of graphs.
_dropped: ContextVar[Graph | None] = ContextVar("whimbrel_dropped", default=None)


def _convert(original: Original, dsk: Any, all_keys: Any = None) -> Any:
    converted = original(dsk, all_keys)
    if (dropped := _dropped.get()) is not None and len(converted) < len(dsk):
        dropped.update({key: task for key, task in dsk.items() if issubclass(type(task), _core.Future)})
    return converted


def _watch(original: Original, *args: Any, **kwargs: Any) -> tuple[Any, Graph]:
    """What the call returns, and the futures that it dropped."""
    dropped: Graph = {}
    token = _dropped.set(dropped)
    try:
        return original(*args, **kwargs), dropped
    finally:
        _dropped.reset(token)


def _needed(dropped: Graph, graph: Any, outputs: Iterable[Any]) -> Graph:
    keys = set(outputs).union(*(getattr(task, "dependencies", ()) for task in graph.values()))
    return {key: dropped[key] for key in keys if key in dropped and key not in graph}


def _optimise(original: Original, dsk: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    from dask.core import flatten

    graph, dropped = _watch(original, dsk, keys, *args, **kwargs)
    if dropped:
        graph.update(_needed(dropped, graph, flatten(list(keys) if isinstance(keys, list | set) else [keys])))
    return graph


def _rename(original: Original, expression: Any) -> Any:
    """For a collection that is an argument of a delayed call."""
    graph, dropped = _watch(original, expression)
    if dropped:
        graph.update(_needed(dropped, graph, ()))
    return graph


def _finalise_arguments(original: Original, args: Any, collections: Any) -> Any:
    """For collections in a container that is an argument of a delayed call."""
    (args, collections), dropped = _watch(original, args, collections)
    for collection in collections if dropped else ():
        for layer in collection.dask.layers.values():
            layer.mapping = {**layer.mapping, **_needed(dropped, layer.mapping, [collection.key])}
    return args, collections


def _bag_from_delayed(original: Original, values: Any) -> Any:
    from dask.highlevelgraph import HighLevelGraph

    bag = original(values)
    if not (isinstance(values, Iterable) and len(bag.dask.layers) == 1):
        return bag
    futures = {value.key: value for value in values if isinstance(value, _core.Future)}
    name = f"futures-{bag.name}"
    graph = HighLevelGraph({name: futures, **bag.dask.layers}, {name: set(), bag.name: {name}})
    return type(bag)(graph, bag.name, bag.npartitions)


def of_dask() -> list[Change]:
    # Dask keeps these private, so a release may lack one.
    places: list[tuple[Any, str, Original]] = [
        (sys.modules.get("dask._task_spec"), "convert_legacy_graph", _convert),
        (getattr(sys.modules.get("dask._expr"), "ProhibitReuse", None), "__dask_graph__", _rename),
        (sys.modules.get("dask.delayed"), "_finalize_args_collections", _finalise_arguments),
    ]
    return [redirect(getattr(owner, name), ours) for owner, name, ours in places if hasattr(owner, name)]


def of_arrays() -> list[Change]:
    return [redirect(sys.modules["dask.array.optimization"].optimize, _optimise)]


def of_bags() -> list[Change]:
    core = sys.modules["dask.bag.core"]
    return [redirect(core.optimize, _optimise), redirect(core.from_delayed, _bag_from_delayed)]

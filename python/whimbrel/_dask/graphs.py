"""Submits one Dask graph, in whichever form it comes, with the options that its annotations give."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import dask
from dask._expr import _AnnotationsTombstone, _HLGExprSequence
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.utils import ensure_dict

from whimbrel import _core
from whimbrel._future import Future
from whimbrel._options import task_options, worker_names
from whimbrel._shuffle import patches
from whimbrel._shuffle.foreign import vet_shuffles

# From an annotation's name to each key's value.
Annotations = dict[str, dict[Any, Any]]

_MANY_LAYERS = 100

# Other annotations are the user's own labels.
_OPTION_OF = {
    "workers": "workers",
    "restrictions": "workers",
    "allow_other_workers": "allow_other_workers",
    "loose_restrictions": "allow_other_workers",
    "resources": "resources",
    "retries": "retries",
    "priority": "priority",
    "executor": "executor",
}


@contextlib.contextmanager
def building_graph() -> Iterator[None]:
    """Gives Dask our shuffles, whichever client is the default, and pauses the garbage collector.

    A graph is many objects and no garbage, and Python would search it again and again.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    owner = object()
    try:
        patches.claim(owner)
        yield
    finally:
        patches.release(owner)
        if was_enabled:
            gc.enable()


def is_worth_optimising(optimise: Any, graph: HighLevelGraph) -> bool:
    """By default, optimising ``delayed`` only culls, in time that grows with layers times outputs.

    Submitting culls too, so that pays only where it spares materialising a few large layers.
    """
    if optimise is Delayed.__dask_optimize__ and not dask.config.get("optimization.fuse.delayed", False):
        return len(graph.layers) < _MANY_LAYERS
    return optimise is not None


def materialise(graph: Any) -> tuple[dict[Any, Any], Annotations]:
    """The tasks and annotations of an expression, a ``HighLevelGraph`` or a mapping."""
    if isinstance(graph, _HLGExprSequence) and all(
        not is_worth_optimising(part.low_level_optimizer, part.hlg) for part in graph.operands
    ):
        graph = HighLevelGraph.merge(*(part.hlg for part in graph.operands))
    if not isinstance(graph, Mapping):
        return ensure_dict(graph.__dask_graph__()), graph.__dask_annotations__()
    annotations: Annotations = {}
    for layer in graph.layers.values() if isinstance(graph, HighLevelGraph) else ():
        for name, value in (layer.annotations or {}).items():
            if name in _OPTION_OF:
                annotations.setdefault(name, {}).update(
                    {key: own for key in layer if _is_given(own := _for_key(value, key))}
                )
    return ensure_dict(graph), annotations


def arrange(keys: Any, futures: Mapping[Any, Future[Any]]) -> Any:
    """A key, or nested lists of keys, with each replaced by its future."""
    return [arrange(key, futures) for key in keys] if isinstance(keys, list) else futures[keys]


def _for_key(value: Any, key: Any) -> Any:
    return value(key) if callable(value) else value


def _is_given(annotation: Any) -> bool:
    """Where Dask has merged layers, it marks the tasks that had no such annotation."""
    return annotation is not None and not isinstance(annotation, _AnnotationsTombstone)


class Submitter:
    """A task's own annotations come first, then the call's options, then ``dask.annotate`` around it."""

    def __init__(self, connection: _core.Connection, options: dict[str, Any], actors: Any) -> None:
        self._connection = connection
        if options["workers"] is not None:
            options["workers"] = worker_names(options["workers"])
        self._options = {
            _OPTION_OF[name]: value for name, value in dask.get_annotations().items() if name in _OPTION_OF
        }
        self._options.update({name: value for name, value in options.items() if value})
        self._outputs_are_actors = actors is True
        self._actors: set[Any] = set()
        if actors is not None and not isinstance(actors, bool):
            for actor in actors if isinstance(actors, list | set | tuple) else [actors]:
                self._actors.update(
                    flatten(actor.__dask_keys__()) if dask.is_dask_collection(actor) else [actor]
                )

    def submit(self, graph: Any, keys: Any) -> dict[Any, Future[Any]]:
        """The future of each of ``keys``, which may be nested in lists."""
        with building_graph():
            return self.submit_tasks(*materialise(graph), keys)

    def submit_tasks(
        self, tasks: dict[Any, Any], annotations: Annotations, keys: Any
    ) -> dict[Any, Future[Any]]:
        tasks = vet_shuffles(tasks)
        outputs = list(dict.fromkeys(flatten([keys])))
        futures = _core.submit_graph(self._connection, tasks, outputs, self._choose_options(annotations))
        return dict(zip(outputs, futures, strict=True))

    def _choose_options(
        self, annotations: Annotations
    ) -> _core.Options | Callable[[Any, bool], _core.Options]:
        by_key = [(_OPTION_OF[name], values) for name, values in annotations.items() if name in _OPTION_OF]
        if not (
            by_key or self._actors or self._outputs_are_actors or any(map(callable, self._options.values()))
        ):
            return _task_options(dict(self._options))

        def options_of(key: Any, is_output: bool) -> _core.Options:
            chosen = {name: _for_key(value, key) for name, value in self._options.items()}
            chosen.update({name: value for name, values in by_key if _is_given(value := values.get(key))})
            chosen["actor"] = key in self._actors or (is_output and self._outputs_are_actors)
            return _task_options(chosen)

        return options_of


def _task_options(chosen: dict[str, Any]) -> _core.Options:
    if (executor := chosen.pop("executor", "default")) != "default":
        raise NotImplementedError(
            f"the annotation executor={executor!r} is not supported: a worker has one kind of slot"
        )
    if chosen.get("workers") is None:
        # An annotation may name workers for other tasks of the graph.
        chosen.pop("allow_other_workers", None)
    if isinstance(priority := chosen.get("priority"), float):
        chosen["priority"] = round(priority)
    return task_options(**chosen)

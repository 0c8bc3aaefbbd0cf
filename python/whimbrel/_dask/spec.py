"""All that the extension knows of Dask's task specification, which Dask keeps private."""

from __future__ import annotations

import enum
from collections.abc import Container
from typing import Any

from dask import _task_spec

from whimbrel import _core

execute_subgraph = _task_spec._execute_subgraph
identity_cast = _task_spec._identity_cast
to_container = _task_spec.NestedContainer.to_container
dict_constructor = _task_spec.Dict.constructor


class Kind(enum.IntEnum):
    LITERAL = 0
    REFERENCE = 1
    ALIAS = 2
    DATA = 3
    TASK = 4
    OPAQUE = 5


def kind_of(cls: Any) -> Kind:
    if issubclass(cls, _task_spec.TaskRef | _core.Future):
        return Kind.REFERENCE
    if not issubclass(cls, _task_spec.GraphNode):
        return Kind.LITERAL
    known = {
        _task_spec.Alias.__call__: Kind.ALIAS,
        _task_spec.DataNode.__call__: Kind.DATA,
        _task_spec.Task.__call__: Kind.TASK,
    }
    return known.get(cls.__call__, Kind.OPAQUE)


def convert(key: Any, task: Any, graph: Container[Any]) -> Any:
    """The node for an entry in the older form, of tuples and plain keys."""
    node = _task_spec.convert_legacy_task(key, task, graph)
    return node if isinstance(node, _task_spec.GraphNode) else _task_spec.DataNode(key, node)

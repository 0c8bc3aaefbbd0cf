"""Calls that are no tasks, such as `Client.run`: their payload, and running it in an executor."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from whimbrel import _core

if TYPE_CHECKING:
    from whimbrel._executor.host import Host


def encode_call(
    function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object], wait: bool = True
) -> bytes:
    """The payload of a call. Without `wait`, an async function goes on after the answer, which is None."""
    if not wait and not inspect.iscoroutinefunction(function):
        raise ValueError("wait=False is only for async functions")
    # The arguments load after the function, whose context may be what finds their modules.
    return _core.dumps((*_core.dump_function(function), _core.dumps((tuple(args), dict(kwargs))), wait))


def run_call(executor: Host, payload: bytes) -> object:
    name, code, context, arguments, wait = _core.loads(payload)
    function, _ = _core.load_function(name, code, context)
    args, kwargs = _core.loads(arguments)
    if has_parameter(function, executor.parameter):
        kwargs[executor.parameter] = executor.subject
    value = function(*args, **kwargs)
    if not inspect.iscoroutine(value):
        return value
    if wait:
        return executor.loop.complete(value)
    executor.loop.start(value)
    return None


def has_parameter(function: Callable[..., Any], name: str) -> bool:
    try:
        return name in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False

"""Pickles what cannot be imported where it arrives: lambdas, closures and a script's classes."""

from __future__ import annotations

import marshal
import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING, Any

import cloudpickle

if TYPE_CHECKING:
    from whimbrel._codec.pickling import Parts

_defined_here: weakref.WeakSet[type] = weakref.WeakSet()
_loaded_here: weakref.WeakSet[type] = weakref.WeakSet()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    parts: Parts

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is CodeType:
            # Unlike cloudpickle's, this keeps the file's name for tracebacks. Version 2 of the
            # format is the last whose bytes do not depend on reference counts.
            return _load_code, (sys.implementation.cache_tag, marshal.dumps(obj, 2))
        reduced = self.parts.reduce(obj)
        if reduced is NotImplemented:
            reduced = super().reducer_override(obj)
        if issubclass(type(obj), type) and isinstance(reduced, tuple) and len(reduced) == 6:
            if obj not in _loaded_here:
                _defined_here.add(obj)
            make, args, state, _, _, fill = reduced
            return make, args, (fill, state), None, None, _fill_class
        return reduced


def _load_code(interpreter: str, data: bytes) -> Any:
    if interpreter != sys.implementation.cache_tag:
        raise RuntimeError(
            f"a function compiled by {interpreter} cannot run on {sys.implementation.cache_tag}\n"
            "hint: use one minor version of Python for the client and for every worker"
        )
    return marshal.loads(data)


def _fill_class(cls: type, how: tuple[Callable[[type, Any], object], Any]) -> None:
    # When an instance comes home, cloudpickle would overwrite its class with the copy that
    # travelled, whose methods no longer see the script's globals.
    if cls not in _defined_here:
        _loaded_here.add(cls)
        fill, state = how
        fill(cls, state)

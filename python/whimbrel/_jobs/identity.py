"""What makes a function or a row the same one in another process, on another day.

Pickles will not do. They name an importable function without its code, and they differ with line
numbers, the order of sets, and an id that each process gives a script's classes.
"""

from __future__ import annotations

import copyreg
import dis
import enum
import functools
import hashlib
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from whimbrel import _core
from whimbrel._codec.pickling import Parts, is_importable, is_module_importable

_SCALARS = (type(None), type(...), bool, float, complex, str)
_WRAPPERS = (staticmethod, classmethod, functools._lru_cache_wrapper)
_PROPERTIES = (property, functools.cached_property)
_DEFINITIONS = (*_WRAPPERS, *_PROPERTIES, FunctionType, type, ModuleType)
_GLOBAL_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_MAX_REMEMBERED = 1024


class Identified:
    """Stands for a function whose identity is known."""

    identity: bytes


def of_function(function: Any) -> bytes:
    """It covers the function's code, and what that uses from its own module or script."""
    if isinstance(function, Identified):
        return function.identity
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    return Identities(getattr(inner, "__module__", None))(function)


class Identities:
    """Importable functions and classes count by their names, unless they are of ``module``.

    With ``unchanging``, an object that many values share is looked at once.
    """

    def __init__(self, module: object = None, *, unchanging: bool = False) -> None:
        self._module = module
        self._unchanging = unchanging
        # By address. Holding each object keeps its address from being used again.
        self._definitions: dict[int, tuple[object, bytes]] = {}
        self._objects: dict[int, tuple[object, bytes]] = {}
        self._open: dict[int, int] = {}

    def __call__(self, value: object) -> bytes:
        if not self._unchanging or len(self._objects) > _MAX_REMEMBERED:
            self._objects.clear()
        try:
            return self._of(value)
        except RecursionError:
            return _hash("pickle", [_core.dumps(value)])

    def _of(self, value: Any) -> bytes:
        cls, address = type(value), id(value)
        if cls is bytes:
            return _hash("bytes", [value])
        if cls is int or cls in _SCALARS:
            return _hash(cls.__name__, [(hex(value) if cls is int else repr(value)).encode()])
        known = self._definitions if cls is FunctionType or isinstance(value, type) else self._objects
        if address in known:
            return known[address][1]
        if address in self._open:
            return _hash(f"{len(self._open) - self._open[address]} levels up", [])
        self._open[address] = len(self._open)
        try:
            identity = self._of_parts(value)
        finally:
            del self._open[address]
        # A tuple may be part of a reduction, and hold a copy of a large array.
        if cls is not tuple:
            known[address] = value, identity
        return identity

    def _of_parts(self, value: Any) -> bytes:
        cls = type(value)
        if cls in (list, tuple):
            return _hash(cls.__name__, map(self._of, value))
        if cls in (set, frozenset, dict):
            return _hash(cls.__name__, sorted(map(self._of, value.items() if cls is dict else value)))
        return _hash("object", [self._of(self._describe(value))])

    def _describe(self, value: Any) -> tuple[object, ...]:
        """Simpler values that say what this one is."""
        cls = type(value)
        if cls is FunctionType or isinstance(value, type):
            if value.__module__ != self._module and is_importable(value):
                return "name", value.__module__, value.__qualname__
            return _function(value) if cls is FunctionType else _class(value)
        if cls is CodeType:
            shape = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
            names = value.co_names, value.co_varnames, value.co_freevars
            return "code", value.co_code, value.co_exceptiontable, value.co_consts, names, shape
        if isinstance(value, _WRAPPERS):
            return cls.__name__, value.__wrapped__
        if isinstance(value, property):
            return "property", value.fget, value.fset
        if isinstance(value, functools.cached_property):
            return "cached property", value.func
        if isinstance(value, ModuleType):
            return "module", value.__name__
        if isinstance(value, _core.Future):
            return "future", value.key
        return _reduction(value)


def _hash(kind: str, parts: Iterable[bytes]) -> bytes:
    digest = hashlib.blake2b(f"{kind}:".encode(), digest_size=16)
    for part in parts:
        digest.update(part)
    return digest.digest()


def _function(function: FunctionType) -> tuple[object, ...]:
    namespace = function.__globals__
    used = {name: namespace[name] for name in _names(function.__code__) if name in namespace}
    if is_module_importable(namespace.get("__name__")):
        # Workers have their own copy of such a module's state, so only what is fixed counts.
        used = {name: value for name, value in used.items() if _is_fixed(value, name.isupper())}
    cells = []
    for cell in function.__closure__ or ():
        try:
            cells.append(cell.cell_contents)
        except ValueError:
            cells.append("empty cell")
    return "function", function.__code__, function.__defaults__, function.__kwdefaults__, cells, used


def _names(code: CodeType) -> Iterator[str]:
    """The globals that it reads. ``co_names`` has the names of attributes too."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in _GLOBAL_READS)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_fixed(value: Any, named_as_constant: bool) -> bool:
    """Whether it is code or a constant, and not state such as a cache."""
    parts: Iterable[object]
    if isinstance(value, tuple | frozenset) or (named_as_constant and type(value) in (list, set)):
        parts = value
    elif named_as_constant and type(value) is dict:
        parts = value.items()
    elif isinstance(value, functools.partial):
        parts = value.func, value.args, *value.keywords.values()
    elif isinstance(value, MethodType | BuiltinMethodType):
        parts = [value.__self__]
    else:
        # What is hashed by its value, as a path or a frozen dataclass is, must not change.
        hashing: object = type(value).__hash__
        is_hashed_by_value = hashing not in (None, object.__hash__)
        return is_hashed_by_value or isinstance(value, (*_SCALARS, *_DEFINITIONS))
    return all(_is_fixed(part, named_as_constant) for part in parts)


def _class(cls: type) -> tuple[object, ...]:
    members = {name: value for name, value in vars(cls).items() if _is_part_of_class(name, value)}
    if issubclass(cls, enum.Enum):
        members |= {name: member.value for name, member in cls.__members__.items()}
    return "class", cls.__qualname__, cls.__bases__, members


def _is_part_of_class(name: str, value: object) -> bool:
    """Python and libraries keep caches and line numbers under names with underscores."""
    if isinstance(value, (*_WRAPPERS, *_PROPERTIES, FunctionType)):
        return True
    if hasattr(type(value), "__get__"):
        return False
    return not name.startswith("_") or (not name.endswith("_") and _is_fixed(value, name.isupper()))


def _reduction(value: Any) -> tuple[object, ...]:
    cls = type(value)
    numpy = sys.modules.get("numpy")
    if numpy is not None and cls is numpy.ndarray and not value.dtype.hasobject:
        return "array", value.dtype, value.shape, value.tobytes()
    try:
        reduced = NotImplemented if cls.__name__ == "ndarray" else Parts().reduce(value)
        if reduced is NotImplemented:
            reduce = copyreg.dispatch_table.get(cls)
            reduced = value.__reduce_ex__(4) if reduce is None else reduce(value)
    except Exception:
        try:
            return "pickle", _core.dumps(value)
        except Exception:
            # It cannot travel, so it belongs to an importable function, and workers have their own.
            return "instance", cls
    if isinstance(reduced, str):
        return "name", getattr(value, "__module__", None), reduced
    return "reduced", *(list(part) if isinstance(part, Iterator) else part for part in reduced)

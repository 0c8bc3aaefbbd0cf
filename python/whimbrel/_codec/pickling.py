"""Pickles a value in parts, with its buffers beside it.

The standard pickler goes first. Only a value that it cannot carry to another process, such as a
lambda or an instance of a script's class, is pickled again with cloudpickle.
"""

from __future__ import annotations

import functools
import pickle
import sys
from types import FunctionType
from typing import Any

from whimbrel._codec.arrays import reduce_array
from whimbrel._codec.devices import OnDeviceError, is_on_device, reduce_through_host

# By class, where the generators behind `random.random` and `numpy.random.rand` are.
_GLOBAL_GENERATORS = {"Random": ("random", "_inst"), "RandomState": ("numpy.random.mtrand", "_rand")}


class _NotImportableError(Exception):
    """Ends the standard pickler's attempt."""


class Parts:
    """Collects what a pickler writes, copying nothing."""

    __slots__ = ("buffers", "chunks", "keeps_devices", "stand_ins", "write")

    def __init__(self, keeps_devices: bool = False) -> None:
        self.keeps_devices = keeps_devices
        self.chunks: list[Any] = []
        self.buffers: list[Any] = []
        self.stand_ins: dict[int, tuple[pickle.PickleBuffer, Any]] = {}
        self.write = self.chunks.append

    def writable(self, data: Any) -> pickle.PickleBuffer:
        """A buffer that arrives as `data`, and writable. Pickle would keep it read-only."""
        stand_in = pickle.PickleBuffer(bytearray())
        self.stand_ins[id(stand_in)] = stand_in, data
        return stand_in

    def add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        found = self.stand_ins.get(id(buffer))
        self.buffers.append(buffer.raw() if found is None else found[1])

    def reduce(self, obj: Any) -> Any:
        """Our own reduction of `obj`, or `NotImplemented`."""
        cls = type(obj)
        if cls.__name__ == "ndarray" and cls.__module__ == "numpy":
            return reduce_array(obj, self.writable)
        if issubclass(cls, BaseException):
            from whimbrel._codec.exceptions import reduce_exception

            return reduce_exception(obj)
        if is_on_device(obj, cls):
            if self.keeps_devices:
                raise OnDeviceError
            return reduce_through_host(obj, cls)
        place = _GLOBAL_GENERATORS.get(cls.__name__)
        if place and obj is getattr(sys.modules.get(place[0]), place[1], None):
            # Each task would draw the same numbers from a copy.
            return _look_up, place
        if cls is functools._lru_cache_wrapper and not is_importable(obj):
            return _cache, (obj.__wrapped__, obj.cache_parameters()), _state(obj, "cache_parameters")
        if issubclass(cls, functools.cached_property):
            return _cached_property, (cls, obj.func), _state(obj, "lock")
        return NotImplemented


def _look_up(module: str, name: str) -> Any:
    return getattr(__import__(module, fromlist=[name]), name)


def _cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _cached_property(cls: Any, function: Any) -> Any:
    made = cls.__new__(cls)
    functools.cached_property.__init__(made, function)
    return made


def _state(obj: object, without: str) -> dict[str, Any]:
    return {name: value for name, value in vars(obj).items() if name != without}


def modules_by_value() -> set[str]:
    """The live set of the modules that the user told cloudpickle to send by value."""
    return getattr(sys.modules.get("cloudpickle.cloudpickle"), "_PICKLE_BY_VALUE_MODULES", set())


def is_module_importable(name: object) -> bool:
    if not isinstance(name, str) or name in ("__main__", "__mp_main__") or name not in sys.modules:
        return False
    by_value = modules_by_value()
    return not (by_value and any(f"{name}.".startswith(f"{module}.") for module in by_value))


def is_importable(definition: Any) -> bool:
    """Whether another process finds this function or class by its name."""
    module = getattr(definition, "__module__", None)
    name = getattr(definition, "__qualname__", None)
    if not isinstance(name, str) or not is_module_importable(module):
        return False
    found: Any = sys.modules[str(module)]
    for part in name.split("."):
        found = getattr(found, part, None)
    return found is definition


class _Pickler(pickle.Pickler):
    __slots__ = ("parts",)
    parts: Parts

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is FunctionType or issubclass(cls, type):
            if is_importable(obj):
                return NotImplemented
            raise _NotImportableError
        return self.parts.reduce(obj)


def _dump_with(pickler_class: Any, value: object, keeps_devices: bool) -> tuple[list[Any], list[Any]]:
    parts = Parts(keeps_devices)
    pickler = pickler_class(parts, 5, buffer_callback=parts.add_buffer)
    pickler.parts = parts
    pickler.dump(value)
    return parts.chunks, parts.buffers


def dump(value: object, keeps_devices: bool = False) -> tuple[list[Any], list[Any]]:
    """The chunks of the value's pickle, and its buffers. ``keeps_devices`` refuses what is on a GPU."""
    try:
        return _dump_with(_Pickler, value, keeps_devices)
    except (MemoryError, OnDeviceError):
        raise
    except Exception:
        from whimbrel._codec.by_value import Pickler

    try:
        return _dump_with(Pickler, value, keeps_devices)
    except (MemoryError, OnDeviceError):
        raise
    except Exception as error:
        what = f"an object of type {type(value).__qualname__}"
        if type(value) is FunctionType:
            what = f"the function {value.__qualname__}"
        raise TypeError(f"Could not serialize {what}: {type(error).__name__}: {error}") from error


def load(data: Any, buffers: list[memoryview]) -> Any:
    try:
        return pickle.loads(data, buffers=buffers)
    except Exception as error:
        error.add_note("This happened while loading a value that another process pickled.")
        if isinstance(error, ImportError):
            error.add_note("hint: install the same packages for the client and for every worker")
        raise

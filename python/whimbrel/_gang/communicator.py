"""``comm``, the first argument of a rank's function, and the call of that function."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from contextvars import ContextVar
from types import CoroutineType
from typing import Any, NoReturn, TypeVar

from whimbrel import _core
from whimbrel._gang import frameworks
from whimbrel._gang.frameworks import check_framework as check_framework

_T = TypeVar("_T")

# The rank that runs here. Where ranks are threads of one process, its environment cannot tell.
running: ContextVar[_core.RankSpec | None] = ContextVar("whimbrel_rank", default=None)

# Filled by the first reduction of an array, so that a gang that makes none needs no NumPy.
_numpy: Any = None
_ndarray: Any = None
_NUMBERS: dict[Any, int] = {}


class Communicator:
    """One rank's way to the others. All ranks must make the same calls in the same order.

    A call raises ``CollectiveError`` on every rank if the calls differ, or if a rank has ended.
    """

    __slots__ = ("_calls", "local_rank", "processor_name", "rank", "size")

    def __init__(self, spec: _core.RankSpec) -> None:
        self._calls = _core.Collectives(spec)
        self.rank = spec.rank
        self.size = spec.size
        self.local_rank = spec.local_rank
        self.processor_name = f"rank:{spec.rank}" if spec.topology == "star" else spec.hostnames[spec.rank]

    def __repr__(self) -> str:
        return f"<Communicator: rank {self.rank} of {self.size}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("comm belongs to its rank, and cannot be sent elsewhere")

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._calls.barrier("")

    def broadcast(self, obj: _T, root: int = 0) -> _T:
        """Returns the ``obj`` of rank ``root``, which may be anything that a task could return."""
        try:
            root = operator.index(root)
            if not 0 <= root < self.size:
                raise ValueError(f"a gang of {self.size} has no rank {root} to be the root")
            encoded = _core.dumps(obj) if root == self.rank else b""
        except Exception as error:
            self._refuse("broadcast", error)
        received: _T = self._calls.broadcast(encoded, root)
        return obj if root == self.rank else received

    def allgather(self, obj: _T) -> list[_T]:
        """Returns a copy of the ``obj`` of each rank, by rank."""
        try:
            encoded = _core.dumps(obj)
        except Exception as error:
            self._refuse("allgather", error)
        return self._calls.allgather(encoded, "")

    def allreduce(self, array: Any, op: str = "sum") -> Any:
        """Combines the ranks' arrays, element by element, into a new one with the same bits on every rank.

        ``op`` is ``"sum"``, ``"min"``, ``"max"``, ``"and"``, ``"or"`` or ``"xor"``. A list or tuple is taken
        as an array. Any other object is combined by its own operators, in order of rank.
        """
        if (
            type(array) is not _ndarray
            or (number := _NUMBERS.get(array.dtype)) is None
            or type(op) is not str
        ):
            return self._reduce_other(array, op)
        if not array.flags.c_contiguous:
            array = array.copy()
        reduced = _numpy.empty(array.shape, array.dtype)
        self._calls.allreduce(
            array, reduced, number, op, "" if array.ndim == 1 else f" in shape {array.shape}"
        )
        return reduced

    def _reduce_other(self, value: Any, op: str) -> Any:
        is_numpy = type(value).__module__ == "numpy" and hasattr(value, "dtype")
        try:
            op = _core.Collectives.op_name(op)
            array = _as_array(value) if is_numpy or isinstance(value, list | tuple) else None
        except Exception as error:
            self._refuse("allreduce", error)
        if array is None:
            return self._fold(value, _operator(op, value), f" for allreduce({op}) of an object")
        if array.dtype in _NUMBERS:
            reduced = self.allreduce(array, op)
        else:
            what = f" for allreduce({op}) of {array.dtype} in shape {array.shape}"
            reduced = _numpy.asarray(self._fold(array, _operator(op, array), what))
        return reduced[()] if isinstance(value, _numpy.generic) else reduced

    def _fold(self, value: Any, combine: Callable[[Any, Any], Any], qualifier: str) -> Any:
        try:
            encoded = _core.dumps(value)
        except Exception as error:
            self._refuse("allreduce", error)
        return functools.reduce(combine, self._calls.allgather(encoded, qualifier))

    def _refuse(self, call: str, error: Exception) -> NoReturn:
        self._calls.refuse(call, str(error))
        raise error

    def _wait_for_others_to_return(self) -> None:
        self._calls.barrier(" on its return")


def _load_numpy() -> None:
    global _numpy, _ndarray
    import numpy

    _NUMBERS.update((numpy.dtype(name), number) for number, name in enumerate(_core.Collectives.numbers()))
    _numpy, _ndarray = numpy, numpy.ndarray


def _as_array(value: Any) -> Any:
    if _numpy is None:
        _load_numpy()
    array = _numpy.asarray(value)
    if array.dtype.kind in "SUV":
        raise TypeError(f"allreduce takes numbers, and this array holds {array.dtype}\nhint: use allgather")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _operator(op: str, value: object) -> Callable[[Any, Any], Any]:
    operators = {"sum": operator.add, "and": operator.and_, "or": operator.or_, "xor": operator.xor}
    if op in operators:
        return operators[op]
    if not hasattr(value, "__array__"):
        return min if op == "min" else max
    import numpy

    return numpy.minimum if op == "min" else numpy.maximum


def run_rank(spec: _core.RankSpec, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Calls ``fn(comm, *args)`` with the gang's framework set up around it."""
    comm = Communicator(spec)
    token = running.set(spec)
    try:
        finish = frameworks.start(spec, comm)
        result = fn(comm, *args)
        if isinstance(result, CoroutineType):
            import asyncio

            result = asyncio.run(result)
        # Not after a failure: a framework's shutdown waits for ranks that wait for this one.
        finish()
        return result
    finally:
        running.reset(token)
        comm._calls.close()

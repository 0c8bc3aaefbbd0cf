"""Turns the arguments of a Rust function into what MessagePack can carry."""

from __future__ import annotations

import dataclasses
import enum
import os
from typing import Any


def simplify(obj: Any) -> Any:
    """An equal object that is nearer to plain data, in the shape that serde expects."""
    cls = type(obj)
    if cls is int:
        raise OverflowError("a Rust function takes no integer of more than 64 bits")
    if cls is str:
        raise ValueError("a Rust function takes only text that is valid UTF-8, and under 4 GiB")
    if isinstance(obj, enum.Enum):
        return obj.value
    if dataclasses.is_dataclass(cls):
        return {field.name: getattr(obj, field.name) for field in dataclasses.fields(cls)}
    if isinstance(obj, os.PathLike):
        return os.fspath(obj)
    if isinstance(obj, range):
        return list(obj)
    if isinstance(obj, memoryview):
        return obj.tobytes()
    bases: tuple[Any, ...] = (int, float, str, bytes)
    for base in bases:
        if isinstance(obj, base) and cls is not base:
            return base(obj)
    if cls.__module__ in ("numpy", "array") and hasattr(obj, "tolist"):
        return obj.tolist()
    raise TypeError(
        f"a Rust function cannot take an object of type {cls.__qualname__}\n"
        "hint: pass numbers, text, bytes, futures, or lists, dicts and dataclasses of those"
    )

"""Checks what users type for durations, sizes, workers and resources, and makes task options of it."""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from whimbrel import _core

if TYPE_CHECKING:
    from datetime import timedelta

Duration: TypeAlias = "float | str | timedelta"
Workers: TypeAlias = "str | int | Iterable[str | int] | None"


class NoDefault(enum.Enum):
    no_default = "no_default"

    def __repr__(self) -> str:
        return "<no_default>"


no_default = NoDefault.no_default


class Limits(NamedTuple):
    """What ``Client.options`` sets."""

    time_limit: float | None = None
    time_request: float | None = None
    cpus: int | None = None
    memory: int | None = None


NO_LIMITS = Limits()


def is_default(value: object) -> bool:
    """Whether ``value`` is ``no_default``: ours, or Dask's."""
    return isinstance(value, enum.Enum) and value.name == "no_default"


def seconds(value: Any, name: str = "timeout") -> float | None:
    """A number of seconds, a ``timedelta``, or text such as "30s"."""
    if value is None:
        return None
    hint = 'hint: give seconds, or text such as "30s", "1.5 hours" or "2m 10s"'
    if hasattr(value, "total_seconds"):
        return float(value.total_seconds())
    try:
        number = float(value)
    except TypeError:
        raise TypeError(f"{name}={value!r} is not a duration\n{hint}") from None
    except ValueError:
        try:
            return _core.parse_duration(value)
        except ValueError as error:
            raise ValueError(f"{name}={value!r} is not a duration: {error}\n{hint}") from None
    if math.isnan(number):
        raise ValueError(f"{name}={value!r} is not a duration\n{hint}")
    return None if number == math.inf else number


def size_bytes(value: Any, name: str) -> int:
    """A number of bytes, or text such as "8GB"."""
    hint = 'hint: give bytes, or text such as "8GB" or "1.5 GiB"'
    try:
        size = int(float(value))
    except TypeError:
        raise TypeError(f"{name}={value!r} is not a size\n{hint}") from None
    except (ValueError, OverflowError):
        try:
            size = _core.parse_size(str(value))
        except ValueError as error:
            raise ValueError(f"{name}={value!r} is not a size: {error}\n{hint}") from None
    if not 0 < size < 2**63:
        raise ValueError(f"{name}={value!r} must be above zero, and below 8 EiB")
    return size


def whole_number(value: Any, name: str, least: int, most: int = 2**31 - 1) -> int:
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        raise TypeError(f"{name}={value!r} must be a whole number") from None
    if not least <= number <= most:
        raise ValueError(f"{name}={value!r} must be between {least} and {most}")
    return number


def require_pickle(owner: str, **families: Iterable[str] | None) -> None:
    """Dask's lists of the serialisers that may be used must allow the one that is."""
    for name, allowed in families.items():
        if allowed is not None and "pickle" not in allowed:
            raise NotImplementedError(f'{owner}({name}=...) must include "pickle": values are always pickled')


def worker_names(workers: Workers) -> list[str]:
    """Addresses, names or hosts. None gives an empty list, which means any worker."""
    if workers is None:
        return []
    if isinstance(workers, str) or not isinstance(workers, Iterable):
        workers = [workers]
    names = list(workers)
    for name in names:
        if not isinstance(name, str) and not hasattr(name, "__index__"):
            raise TypeError(f"workers= takes addresses, names and hosts, not {name!r}")
    return [str(name) for name in names]


def change_limits(limits: Limits, time_limit: Any, time_request: Any, cpus: Any, memory: Any) -> Limits:
    """``limits``, with each value that is not None in place of the old one."""
    changes: dict[str, Any] = {}
    for name, value in (("time_limit", time_limit), ("time_request", time_request)):
        if value is not None:
            duration = changes[name] = seconds(value, name)
            if duration is not None and duration <= 0:
                raise ValueError(f"{name}={value!r} must be above zero")
    if cpus is not None:
        changes["cpus"] = whole_number(cpus, "cpus", 1)
    if memory is not None:
        changes["memory"] = size_bytes(memory, "memory")
    return limits._replace(**changes)


def task_options(
    limits: Limits = NO_LIMITS,
    *,
    workers: Workers = None,
    resources: Mapping[str, float] | None = None,
    retries: int | None = None,
    priority: float | None = 0,
    allow_other_workers: bool | None = False,
    actor: bool = False,
) -> _core.Options:
    """Equal arguments give the same object, so that their rows travel together."""
    if allow_other_workers not in (True, False, None):
        raise TypeError(f"allow_other_workers={allow_other_workers!r} must be True or False")
    if allow_other_workers and workers is None:
        raise ValueError("allow_other_workers= has no meaning without workers=")
    return _shared_options(
        limits,
        tuple(worker_names(workers)),
        () if resources is None else _amounts(resources),
        whole_number(retries, "retries", 0) if retries else 0,
        whole_number(priority, "priority", -(2**31) + 1) if priority else 0,
        bool(allow_other_workers),
        bool(actor),
    )


def _amounts(resources: Mapping[str, float]) -> tuple[tuple[str, float], ...]:
    try:
        amounts = sorted((name, float(amount)) for name, amount in resources.items())
    except (AttributeError, TypeError, ValueError):
        amounts = None
    if amounts is None or not all(
        isinstance(name, str) and 0 <= amount < math.inf for name, amount in amounts
    ):
        raise ValueError(f'resources={resources!r} must map names to amounts, such as {{"GPU": 1}}')
    return tuple(amounts)


@functools.lru_cache(maxsize=1024)
def _shared_options(
    limits: Limits,
    workers: tuple[str, ...],
    resources: tuple[tuple[str, float], ...],
    retries: int,
    priority: int,
    allow_other_workers: bool,
    actor: bool,
) -> _core.Options:
    return _core.Options(
        priority=priority,
        retries=retries,
        workers=workers,
        allow_other_workers=allow_other_workers,
        resources=resources,
        actor=actor,
        **limits._asdict(),
    )

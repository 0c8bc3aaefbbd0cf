"""The names that libraries take from the submodules of ``distributed``, and that Whimbrel does not export."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from whimbrel import _core, _current


def parse_address(addr: str, strict: bool = False) -> tuple[str, str]:
    scheme, found, place = addr.rpartition("://")
    if strict and not found:
        raise ValueError(f"the address {addr!r} has no scheme, such as tcp://")
    return scheme or "tcp", place


def parse_host_port(address: str | tuple[str, int], default_port: int | None = None) -> tuple[str, int]:
    if isinstance(address, tuple):
        return address
    place = parse_address(address)[1]
    host, found, port = place.rpartition(":")
    if found and "]" not in port:
        return host.strip("[]"), int(port)
    if default_port is None:
        raise ValueError(f"the address {address!r} has no port")
    return place.strip("[]"), default_port


def get_address_host_port(addr: str, strict: bool = False) -> tuple[str, int]:
    if parse_address(addr, strict)[0] in ("unix", "inproc"):
        raise ValueError(f"the address {addr!r} has no host and port")
    return parse_host_port(addr)


def get_address_host(addr: str) -> str:
    return "127.0.0.1" if parse_address(addr)[0] in ("unix", "inproc") else parse_host_port(addr, 0)[0]


class ThreadState:
    """Has ``key`` and ``execution_state`` on a thread that runs a task, and only there."""

    @property
    def key(self) -> Any:
        if (worker := _current._running_worker()) is not None:
            with contextlib.suppress(ValueError, RuntimeError):
                return worker.get_current_task()
        raise AttributeError("this thread runs no task")

    @property
    def execution_state(self) -> dict[str, Any]:
        _ = self.key
        return {"worker": _current._running_worker()}


def _imported(module: str, name: str | None = None) -> Callable[[], Any]:
    def find() -> Any:
        try:
            found = importlib.import_module(module)
        except ImportError as error:
            raise AttributeError(f"distributed's {name or module!r} needs Dask") from error
        return found if name is None else getattr(found, name)

    return find


def _given(value: object) -> Callable[[], Any]:
    return partial(lambda found: found, value)


_FROM_DASK = ("format_bytes", "format_time", "funcname", "key_split", "parse_bytes", "parse_timedelta")
_ADDRESSING = (parse_address, parse_host_port, get_address_host, get_address_host_port)

# How to get each. Libraries compare `__version__` with Dask's releases, which `distributed` follows.
NAMES: dict[str, Callable[[], Any]] = {
    "__version__": _imported("dask", "__version__"),
    "dask": _imported("dask"),
    "config": _imported("dask.config", "config"),
    **{name: _imported("dask.utils", name) for name in _FROM_DASK},
    **{function.__name__: _given(function) for function in _ADDRESSING},
    "thread_state": _given(ThreadState()),
    "iscoroutinefunction": _given(inspect.iscoroutinefunction),
    "time": _given(time.time),
    "monotonic": _given(time.monotonic),
    "MEMORY_LIMIT": _core.available_memory_bytes,
    "CommClosedError": _given(ConnectionError),
    "_get_global_client": _given(_current.find_client),
    "DoneAndNotDoneFutures": _imported("whimbrel._waiting", "DoneAndNotDoneFutures"),
}

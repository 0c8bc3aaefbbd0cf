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
_FROM_COMM = (
    *("Backend", "Comm", "Listener", "backends", "get_backend", "listen", "to_serialize"),
    *("get_address_host", "get_address_host_port", "normalize_address", "parse_address", "parse_host_port"),
    *("unparse_address", "unparse_host_port"),
)

# How to get each. Libraries compare `__version__` with Dask's releases, which `distributed` follows.
NAMES: dict[str, Callable[[], Any]] = {
    "__version__": _imported("dask", "__version__"),
    "dask": _imported("dask"),
    "config": _imported("dask.config", "config"),
    **{name: _imported("dask.utils", name) for name in _FROM_DASK},
    **{name: _imported("whimbrel.comm", name) for name in _FROM_COMM},
    "thread_state": _given(ThreadState()),
    "iscoroutinefunction": _given(inspect.iscoroutinefunction),
    "time": _given(time.time),
    "monotonic": _given(time.monotonic),
    "MEMORY_LIMIT": _core.available_memory_bytes,
    "CommClosedError": _given(ConnectionError),
    "_get_global_client": _given(_current.find_client),
    "DoneAndNotDoneFutures": _imported("whimbrel._waiting", "DoneAndNotDoneFutures"),
}

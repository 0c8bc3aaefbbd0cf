"""What Dask, xarray and joblib do differently on a cluster, and would do only for ``distributed``."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import whimbrel
from whimbrel._compat import holding
from whimbrel._compat.hooks import put, redirect

if TYPE_CHECKING:
    from whimbrel._compat.hooks import Change

Original = Callable[..., Any]


def _is_ours(scheduler: Any = None) -> bool:
    """Whether Dask would compute on Whimbrel, given this ``scheduler=`` argument."""
    if isinstance(scheduler, whimbrel.Client):
        return True
    if (base := sys.modules.get("dask.base")) is None:
        return False
    get = base.get_scheduler(scheduler=scheduler)
    if get is None:
        return False
    # Asking the named one for its client would open a connection inside a task.
    is_named = get is base.named_schedulers.get("whimbrel")
    return is_named or isinstance(getattr(get, "__self__", None), whimbrel.Client)


def _scheduler_lock(original: Original, collection: Any = None, scheduler: Any = None) -> Any:
    return whimbrel.Lock() if _is_ours(scheduler) else original(collection, scheduler)


def _wait(original: Original, x: Any, timeout: Any = None, return_when: str = "ALL_COMPLETED") -> Any:
    if whimbrel.futures_of(x) or _is_ours():
        return whimbrel.wait(x, timeout, return_when)
    return original(x, timeout, return_when)


def _store(original: Original, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if not given.get("return_stored") and _is_ours(kwargs.get("scheduler")):
        targets = given["targets"]
        for target in targets if isinstance(targets, list | tuple) else [targets]:
            if kind := _kind_in_memory(target):
                raise RuntimeError(
                    f"Cannot store into {kind} from a cluster: each task would fill a copy of it\n"
                    'hint: store to a file, assign the result of compute(), or use scheduler="threads"'
                )
    return original(*args, **kwargs)


def _kind_in_memory(target: Any) -> str | None:
    """What to call the target, if its contents are pickled with it or exist only in this process."""
    if isinstance(target, sys.modules["numpy"].ndarray):
        return "a NumPy array"
    if not type(target).__module__.startswith("zarr."):
        return None
    store = target.store
    while (inner := vars(store).get("_store")) is not None:
        store = inner
    files = getattr(store, "fs", None)
    is_memory = getattr(getattr(files, "sync_fs", files), "protocol", None) == "memory"
    if is_memory or type(store).__name__.endswith(("MemoryStore", "KVStore")):
        return "an in memory Zarr Array"
    return None


def _xarray_scheduler(original: Original, get: Any = None, collection: Any = None) -> Any:
    return "distributed" if _is_ours(get) else original(get, collection)


def _xarray_lock_maker(original: Original, scheduler: str | None = None) -> Any:
    return whimbrel.Lock if scheduler == "distributed" and _is_ours() else original(scheduler)


def _joblib_backend(*args: Any, **kwargs: Any) -> Any:
    from whimbrel._compat.joblib_backend import Backend

    return Backend(*args, **kwargs)


def _dask() -> list[Change]:
    base, utils = sys.modules["dask.base"], sys.modules["dask.utils"]
    return [
        redirect(utils.get_scheduler_lock, _scheduler_lock),
        redirect(base.wait, _wait),
        *holding.of_dask(),
    ]


def _dask_array() -> list[Change]:
    return [redirect(sys.modules["dask.array.core"].store, _store), *holding.of_arrays()]


def _xarray() -> list[Change]:
    names = vars(sys.modules["xarray.backends.locks"])
    ours: dict[str, Callable[..., Any]] = {
        "get_dask_scheduler": _xarray_scheduler,
        "_get_scheduler": _xarray_scheduler,  # Its name in earlier releases.
        "_get_lock_maker": _xarray_lock_maker,
    }
    return [redirect(names[name], function) for name, function in ours.items() if name in names]


def _joblib() -> list[Change]:
    return [put(sys.modules["joblib.parallel"].BACKENDS, "dask", _joblib_backend)]


CHANGES = {
    "dask": _dask,
    "dask.array": _dask_array,
    "dask.bag": holding.of_bags,
    "xarray": _xarray,
    "joblib": _joblib,
}

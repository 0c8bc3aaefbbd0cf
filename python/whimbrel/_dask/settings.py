"""What changes in Dask while Whimbrel is its default scheduler, and how that is undone."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.base

from whimbrel import _current

_NAME = "whimbrel"


class _CurrentGet:
    """Passes for the ``get`` method of whichever client is current, since Dask looks at its owner."""

    @property
    def __self__(self) -> Any:
        return _current.get_client() if _current._running_worker() else _current.default_client()

    def __call__(self, graph: Any, keys: Any, **kwargs: Any) -> Any:
        client = self.__self__
        if not client.asynchronous or not kwargs.get("sync", True):
            return client.get(graph, keys, **kwargs)
        if fallback := dask.config.get("admin.async-client-fallback", None):
            warnings.warn(f"the client is asynchronous, so the {fallback} scheduler is used", stacklevel=3)
            return dask.base.get_scheduler(scheduler=fallback)(graph, keys, **kwargs)
        raise RuntimeError(
            "dask.compute cannot block on an asynchronous Client\nhint: write `await client.compute(x)`"
        )

    def __eq__(self, other: object) -> bool:
        client = _current.find_client()
        return other is self or (client is not None and other == client.get)

    def __hash__(self) -> int:
        return hash(_NAME)


def _await_collection(collection: Any) -> Generator[Any, None, Any]:
    from whimbrel import _core
    from whimbrel._future import futures_of
    from whimbrel._steps import just, run_async

    yield from run_async(just(_core.ended(futures_of(collection)))).__await__()
    return collection


class _Place(NamedTuple):
    """Something in Dask that can be read and written, where ``None`` stands for nothing."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


def _setting(name: str) -> _Place:
    def write(value: Any) -> None:
        if value is None and "." not in name:
            dask.config.config.pop(name, None)
        else:
            dask.config.set({name: value})

    return _Place(partial(dask.config.get, name, None), write)


def _scheduler_name(name: str) -> _Place:
    names = dask.base.named_schedulers
    return _Place(partial(names.get, name), lambda get: names.update({name: get}) if get else names.pop(name))


def _attribute(owner: object, name: str) -> _Place:
    return _Place(partial(getattr, owner, name, None), partial(setattr, owner, name))


_GET = _CurrentGet()
_SCHEDULER = _setting("scheduler")

_ALWAYS = {
    _SCHEDULER: _NAME,
    _scheduler_name("distributed"): _GET,
    _scheduler_name("dask.distributed"): _GET,
    _attribute(dask.base.DaskMethodsMixin, "__await__"): _await_collection,
}

# Left alone, Dask picks "disk", which silently loses rows between hosts, or where `distributed` is
# installed "p2p", which needs that package's workers.
_METHODS = {_setting("dataframe.shuffle.method"): "tasks", _setting("array.rechunk.method"): "tasks"}
_UNUSABLE_METHODS = (None, "disk", "p2p")


class Replaced:
    """The earlier value and ours, of each place that one claim changed."""

    def __init__(self, values: dict[_Place, tuple[Any, Any]]) -> None:
        self._values = values

    def inherit(self, older: Replaced) -> None:
        self._values = older._values | self._values

    def restore(self) -> None:
        """What the user has changed since then stays."""
        for place, (earlier, ours) in self._values.items():
            if place.read() == ours:
                place.write(earlier)


def replace_settings() -> Replaced:
    # The name outlives every claim, as a setting that the user restores later may hold it.
    dask.base.named_schedulers[_NAME] = _GET
    wanted = _ALWAYS | {place: ours for place, ours in _METHODS.items() if place.read() in _UNUSABLE_METHODS}
    values = {place: (place.read(), ours) for place, ours in wanted.items() if place.read() is not ours}
    for place, (_, ours) in values.items():
        place.write(ours)
    return Replaced(values)

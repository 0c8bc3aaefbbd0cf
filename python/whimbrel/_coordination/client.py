"""The client's methods for datasets, metadata, events and the executors' preparations."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, cast

from whimbrel import _core
from whimbrel._client.base import Base
from whimbrel._coordination.calls import Entry, ask, finish, pack, spell, unpack
from whimbrel._options import is_default, no_default
from whimbrel._steps import Steps, run_async

if TYPE_CHECKING:
    from concurrent.futures import Future

    from whimbrel._client import Client
    from whimbrel._coordination.datasets import Datasets

_Handler = Callable[[tuple[float, Any]], object]


class Coordinating(Base):
    @property
    def _coordinator(self) -> _core.Coordinator:
        # Two threads may each make one, but `setdefault` lets only one be used.
        found = self.__dict__.get("_calls") or self.__dict__.setdefault(
            "_calls", _core.Coordinator(self._connection)
        )
        return cast("_core.Coordinator", found)

    @property
    def datasets(self) -> Datasets:
        """The published datasets, as a mapping."""
        from whimbrel._coordination.datasets import Datasets

        return Datasets(self)

    def publish_dataset(self, *args: Any, name: Any = None, override: bool = False, **kwargs: Any) -> Any:
        """Stores values in the scheduler by name. Futures in them keep their results past this client.

        Write ``publish_dataset(x=x)``, ``publish_dataset(x, name="x")`` or ``publish_dataset({"x": x})``.
        Without ``override``, a name that is taken raises ``KeyError`` and nothing is published.
        """
        asynchronous = kwargs.pop("asynchronous", None)
        values: dict[Any, Any] = dict(kwargs)
        if name is not None:
            if not args:
                raise ValueError(
                    f"there is nothing to publish\nhint: write publish_dataset(data, name={name!r})"
                )
            values[name] = args[0] if len(args) == 1 else args
        elif len(args) == 1 and isinstance(args[0], Mapping):
            values.update(args[0])
        elif args:
            raise ValueError("a dataset needs a name\nhint: write publish_dataset(x=data), or pass name=")

        def steps() -> Steps[None]:
            entries = [([spell(name)], pack(value)) for name, value in values.items()]
            call = self._coordinator.call("store", "dataset", entries, override)
            try:
                yield from finish(call)
            except ValueError as error:
                raise KeyError(f"Dataset {error}") from None

        return self._run(steps(), asynchronous)

    def unpublish_dataset(self, name: Any, *, asynchronous: bool | None = None) -> Any:
        """Removes the dataset of that name, or of each in a list, if there is one."""

        def steps() -> Steps[None]:
            yield from ask(self, "remove", "dataset", _each_spelled(name))

        return self._run(steps(), asynchronous)

    def list_datasets(self, *, asynchronous: bool | None = None) -> Any:
        """The names of the published datasets."""
        from ast import literal_eval

        def use(names: list[str]) -> tuple[Any, ...]:
            return tuple(sorted(map(literal_eval, names), key=str))

        return self._run(ask(self, "list", "dataset", use=use), asynchronous)

    def get_dataset(self, name: Any, default: Any = no_default, *, asynchronous: bool | None = None) -> Any:
        """The dataset of that name, or a list for a list of names. With no ``default``, a miss raises."""
        names = _each_spelled(name)

        def use(entries: list[Entry]) -> Any:
            found = {entry[0][0]: unpack(cast("Client", self), entry) for entry in entries}
            if is_default(default) and (missing := [one for one in names if one not in found]):
                raise KeyError(f"Dataset {missing[0]} not found")
            values = [found.get(one, default) for one in names]
            return values if isinstance(name, list) else values[0]

        return self._run(ask(self, "read", "dataset", [[one] for one in names], use=use), asynchronous)

    def set_metadata(self, key: Any, value: object) -> Any:
        """Stores a value in the scheduler. A list of keys is a path into nested dictionaries."""

        def steps(payload: bytes) -> Steps[None]:
            yield from ask(self, "store", "metadata", [(_each_spelled(key), (payload, []))], True)

        return self._run(steps(_core.dumps(value)))

    def get_metadata(self, keys: Any, default: Any = no_default) -> Any:
        """The value that ``set_metadata`` stored at that key, or at that list of keys."""
        from ast import literal_eval

        path = list(map(spell, keys if isinstance(keys, list | tuple) else [keys]))

        def use(entries: list[Entry]) -> Any:
            tree: Any = {}
            for names, payload, _ in entries:
                _graft(tree, list(map(literal_eval, names)), _core.loads(payload))
            for key in map(literal_eval, path):
                try:
                    tree = tree[key]
                except (LookupError, TypeError):
                    if is_default(default):
                        raise KeyError(key) from None
                    return default
            return tree

        return self._run(ask(self, "read", "metadata", [path], use=use))

    def log_event(self, topic: str | Collection[str], msg: object) -> Any:
        """Records ``msg`` with the time, under one topic or several."""
        topics = [topic] if isinstance(topic, str) else list(topic)
        call = self._coordinator.call("log", topics, _core.dumps((time.time(), msg)))

        def steps() -> Steps[None]:
            yield from finish(call)

        return self._run(steps())

    def get_events(self, topic: str | None = None) -> Any:
        """The ``(time, msg)`` pairs of a topic, oldest first, or a dictionary of those of every topic."""

        def use(events: list[tuple[int, str, bytes]]) -> Any:
            topics: dict[str, list[Any]] = {}
            for _, name, payload in events:
                topics.setdefault(name, []).append(_core.loads(payload))
            if topic is not None:
                return tuple(topics.get(topic, ()))
            return {name: tuple(logged) for name, logged in topics.items()}

        return self._run(ask(self, "history", topic, use=use))

    def subscribe_topic(self, topic: str, handler: _Handler) -> None:
        """Calls ``handler((time, msg))`` for each later event of the topic, in place of any other handler.

        It runs on the client's event loop, and may be a coroutine function.
        """
        import asyncio

        is_new = topic not in self._handlers
        self._handlers[topic] = handler
        if is_new:
            start = self._coordinator.call("listen", topic, None)
            listening = asyncio.run_coroutine_threadsafe(self._listen(topic, start), self._event_loop())
            self._listeners[topic] = listening
            if not self.asynchronous:
                start.answer().wait()

    def unsubscribe_topic(self, topic: str) -> None:
        """Stops calling the topic's handler."""
        if self._handlers.pop(topic, None) is None:
            raise ValueError(f"No event handler known for topic {topic}.")
        self._listeners.pop(topic).cancel()

    @property
    def _handlers(self) -> dict[str, _Handler]:
        return cast("dict[str, _Handler]", self.__dict__.setdefault("_topic_handlers", {}))

    @property
    def _listeners(self) -> dict[str, Future[None]]:
        return cast("dict[str, Future[None]]", self.__dict__.setdefault("_topic_listeners", {}))

    async def _listen(self, topic: str, start: _core.Call) -> None:
        import inspect
        import logging

        from whimbrel._errors import ClosedClientError

        logger = logging.getLogger("whimbrel")
        try:
            seen = await run_async(finish(start))
            while True:
                for seen, _, payload in await run_async(ask(self, "listen", topic, seen)):  # noqa: B020
                    if (handler := self._handlers.get(topic)) is None:
                        return
                    try:
                        if inspect.isawaitable(outcome := handler(_core.loads(payload))):
                            await outcome
                    except Exception:
                        logger.exception("the handler of the topic %r failed on event %d", topic, seen)
        except ClosedClientError:
            pass
        except RuntimeError:
            logger.exception("the subscription to the topic %r has ended", topic)

    def _closing(self) -> None:
        for topic in list(self._listeners):
            self.unsubscribe_topic(topic)
        super()._closing()

    def _prepare(
        self, name: str, call: bytes, undo: bytes | None = None
    ) -> Steps[dict[str, BaseException | None]]:
        """Has every Python executor, present or to come, run ``call`` before its next job.

        An earlier one of that name runs its ``undo``, and gives up its place in the order. Returns
        what the call raised, or None, for each worker that is there.
        """
        yield from ask(self, "prepare", name, call, undo)
        return dict((yield from ask(self, "prepared", name)))

    def _unprepare(self, name: str) -> Steps[bool]:
        """Removes a preparation and waits for its ``undo``. Says whether there was one."""
        if found := bool((yield from ask(self, "unprepare", name))):
            yield from ask(self, "prepared", name)
        return found

    def _preparations(self) -> Steps[list[str]]:
        return list((yield from ask(self, "preparations")))


def _each_spelled(name: Any) -> list[str]:
    return list(map(spell, name if isinstance(name, list) else [name]))


def _graft(tree: Any, path: list[Any], value: object) -> None:
    """Sets ``value`` at ``path``, making a dictionary of whatever has no such place."""

    def fits(node: object, key: object) -> bool:
        in_list = isinstance(node, list) and isinstance(key, int) and -len(node) <= key < len(node)
        return in_list or isinstance(node, dict)

    for key, after in zip(path, path[1:], strict=False):  # noqa: RUF007
        if not fits(tree.get(key) if isinstance(tree, dict) else tree[key], after):
            tree[key] = {}
        tree = tree[key]
    tree[path[-1]] = value

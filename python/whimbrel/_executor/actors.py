"""The actors of one executor, and the running of the calls that come for them.

A caller's calls form a stream of numbered batches. Each batch is one request, which returns with the
outcomes that are ready, or at once when the next batch arrives. So calls start in their order, and one
that waits for a later call does not hold that back.
"""

from __future__ import annotations

import inspect
import os
import queue
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from whimbrel import _core
from whimbrel._executor.worker import get_worker

if TYPE_CHECKING:
    from whimbrel._actor import Actor
    from whimbrel._executor.threads import Executor
    from whimbrel._executor.worker import TaskWorker

# A number, the actor's identity, a name, and pickled arguments, or None to read an attribute.
Call: TypeAlias = tuple[int, str, str, bytes | None]
# The call's number, and a pickled value or an exception as `dump_exception` gives it.
Outcome: TypeAlias = tuple[int, bytes | tuple[str, str, bytes]]

# A batch waits this long for the one before it, which a broken link may have swallowed.
_ORDER_PATIENCE_S = 60
_KEPT_STREAMS = 4096

_stage_lock = threading.Lock()
_thread = threading.local()


def lost(reason: str) -> RuntimeError:
    return RuntimeError(
        f"Worker holding Actor was lost: {reason}\nhint: the result of the actor's future is a new actor"
    )


class Housing:
    """The resident behind an actor's task. The actor ends with it, and it travels as a handle."""

    def __init__(self, instance: object, worker: TaskWorker, cluster: str) -> None:
        self.instance = instance
        self.key = worker.get_current_task()
        # An actor that is made again is another, which old handles must not reach.
        self.identity = os.urandom(16).hex()
        attributes = tuple(getattr(instance, "__dict__", ()))
        self._details = type(instance), worker.address, self.key, self.identity, cluster, attributes

    def handle(self) -> Actor:
        from whimbrel._actor import handle

        return handle(*self._details)

    def __reduce__(self) -> tuple[Any, ...]:
        from whimbrel._actor import handle

        return handle, self._details


class _Stream:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.last_batch = 0
        self.unfinished = 0
        self.outcomes: list[Outcome] = []

    def finish(self, outcome: Outcome) -> None:
        with self.changed:
            self.unfinished -= 1
            self.outcomes.append(outcome)
            self.changed.notify_all()


class Stage:
    """As in Dask, one thread runs the plain methods of all of an executor's actors."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.housings: weakref.WeakValueDictionary[str, Housing] = weakref.WeakValueDictionary()
        self._streams: OrderedDict[str, _Stream] = OrderedDict()
        self._lock = threading.Lock()
        self._turns: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        executor.start_thread("actors", self._take_turns)

    def instances(self) -> dict[Hashable, object]:
        housings = (reference() for reference in self.housings.valuerefs())
        return {housing.key: housing.instance for housing in housings if housing is not None}

    def close(self) -> None:
        self._turns.put(None)

    def exchange(self, name: str, batch: int, follows: bool, calls: list[Call]) -> list[Outcome]:
        stream = self._stream(name)
        with stream.changed:
            if follows and not stream.changed.wait_for(
                lambda: stream.last_batch >= batch - 1, _ORDER_PATIENCE_S
            ):
                raise ConnectionError("earlier calls to the actor did not arrive")
            if not (calls or stream.outcomes or stream.unfinished):
                raise lost("the calls that were under way are unknown to its executor")
            stream.unfinished += len(calls)
        for call in calls:
            self._start(stream, *call)
        with stream.changed:
            stream.last_batch = batch
            stream.changed.notify_all()
            stream.changed.wait_for(
                lambda: stream.outcomes or stream.last_batch > batch or not stream.unfinished
            )
            outcomes, stream.outcomes = stream.outcomes, []
        return outcomes

    def _stream(self, name: str) -> _Stream:
        with self._lock:
            stream = self._streams.setdefault(name, _Stream())
            self._streams.move_to_end(name)
            if len(self._streams) > _KEPT_STREAMS:
                idle = (other for other, kept in self._streams.items() if not kept.unfinished)
                if (oldest := next(idle)) != name:
                    del self._streams[oldest]
            return stream

    def _start(self, stream: _Stream, number: int, identity: str, name: str, arguments: bytes | None) -> None:
        try:
            if (housing := self.housings.get(identity)) is None:
                raise lost("the actor was released, or its executor was replaced")
            member = getattr(housing.instance, name)
            if arguments is None:
                stream.finish((number, _core.dumps(member)))
                return
            args, kwargs = _core.loads(arguments)
            if inspect.iscoroutinefunction(member):
                self._executor.loop.start(self._await(stream, number, member(*args, **kwargs)))
            else:
                self._turns.put(partial(self._call, stream, number, partial(member, *args, **kwargs)))
        except BaseException as error:
            stream.finish((number, _core.dump_exception(error)))

    def _take_turns(self) -> None:
        _thread.stage = self
        while (turn := self._turns.get()) is not None:
            turn()
            del turn

    def _call(self, stream: _Stream, number: int, method: Callable[[], object]) -> None:
        try:
            stream.finish((number, _core.dumps(method())))
        except BaseException as error:
            stream.finish((number, _core.dump_exception(error)))

    async def _await(self, stream: _Stream, number: int, coroutine: Any) -> None:
        try:
            stream.finish((number, _core.dumps(await coroutine)))
        except BaseException as error:
            stream.finish((number, _core.dump_exception(error)))


def house(instance: object, cluster: str) -> Housing:
    """Makes an actor of what this thread's task returned."""
    worker = get_worker()
    housing = Housing(instance, worker, cluster)
    with _stage_lock:
        stage = worker._executor.stage = worker._executor.stage or Stage(worker._executor)
        stage.housings[housing.identity] = housing
    return housing


def neighbour(identity: str) -> Housing | None:
    """The actor, if this very thread runs its methods. Waiting for one of those would never end."""
    stage: Stage | None = getattr(_thread, "stage", None)
    return None if stage is None else stage.housings.get(identity)


def exchange(name: str, batch: int, follows: bool, calls: list[Call]) -> list[Outcome]:
    """Starts the calls of one batch. ``follows`` says that the batch before it may be on its way."""
    if (stage := get_worker()._executor.stage) is None:
        raise lost("its executor was replaced")
    return stage.exchange(name, batch, follows, calls)

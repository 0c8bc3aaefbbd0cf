"""Calls to the scheduler, and the names and values that go in them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from whimbrel import _core, _current
from whimbrel._future import futures_of
from whimbrel._steps import Steps

if TYPE_CHECKING:
    from whimbrel._client import Client

# Its path, its payload, and whether it has futures in it.
Entry: TypeAlias = tuple[list[str], bytes, bool]


def spell(name: Any) -> str:
    """The text that the scheduler knows a name by. ``ast.literal_eval`` reads it back."""
    return repr(_plain(name))


def _plain(name: Any) -> object:
    if isinstance(name, tuple | list):
        return tuple(map(_plain, name))
    if isinstance(name, str):
        return str.__str__(name)
    if name is None or isinstance(name, bool):
        return name
    if isinstance(name, bytes):
        return bytes(name)
    if isinstance(name, float) and name - name == 0:
        return float(name)
    if hasattr(name, "__index__"):
        return operator.index(name)
    raise TypeError(f"a name is text, bytes, a finite number or a tuple of those, not {name!r}")


def pack(value: object) -> tuple[bytes, list[Any]]:
    """The value's bytes, and the keys of the tasks to keep with it."""
    return _core.dumps(value), [future.key for future in futures_of(value)]


def unpack(client: Client, entry: Entry) -> Any:
    """The entry's value, whose futures belong to ``client``."""
    _, payload, has_futures = entry
    value = _core.loads(payload)
    if has_futures:
        for future in futures_of(value):
            future.bind_client(client)
    return value


def finish(
    call: _core.Call, timeout: float | None = None, use: Callable[[Any], Any] | None = None
) -> Steps[Any]:
    """Waits for the answer, and returns what ``use`` makes of it. After ``timeout`` it returns None.

    If anything is raised on the way, what the call took is given back.
    """
    try:
        answer = yield call.answer(timeout)
        if answer is not None:
            answer = answer if use is None else use(answer)
            call.accept()
        return answer
    finally:
        call.abandon()


def ask(
    client: Any,
    verb: str,
    *args: object,
    timeout: float | None = None,
    use: Callable[[Any], Any] | None = None,
) -> Steps[Any]:
    """Makes a call, as ``finish`` describes."""
    return (yield from finish(client._coordinator.call(verb, *args), timeout, use))


def fresh_name(prefix: str) -> str:
    import uuid

    return f"{prefix}-{uuid.uuid4().hex}"


class Shared:
    """Lives in the scheduler, and is reached through the client that it was given, or else found."""

    _given: Client | None = None
    _found: Client | None = None

    @property
    def client(self) -> Client:
        """The client that it uses: inside a task, a client of the task's cluster."""
        if self._given is not None:
            return self._given
        if self._found is None or self._found.status == "closed":
            try:
                self._found = _current.get_client()
            except ValueError as error:
                raise RuntimeError(
                    f"this {type(self).__name__} has no client\n"
                    "hint: start a whimbrel.Client first, or use it inside a task"
                ) from error
        return self._found

"""Takes what tasks write out of the streams of a process that they share with its user."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from whimbrel import _core

_lock = threading.Lock()


class Diversion:
    """Stands for a text stream, and is that stream to all but the threads of tasks."""

    def __init__(self, stream: Any, descriptor: int) -> None:
        self._stream, self._descriptor = stream, descriptor
        self._users = 0

    def write(self, text: str) -> int:
        if isinstance(text, str) and _core.write_as_task(self._descriptor, text):
            return len(text)
        return self._stream.write(text)  # type: ignore[no-any-return]

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (sys, "stdout" if self._descriptor == 1 else "stderr")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def diverting(name: str, descriptor: int) -> Iterator[None]:
    with _lock:
        stream = getattr(sys, name)
        diversion = stream if isinstance(stream, Diversion) else Diversion(stream, descriptor)
        diversion._users += 1
        _swap(name, stream, diversion)
    try:
        yield
    finally:
        with _lock:
            diversion._users -= 1
            if diversion._users == 0:
                _swap(name, diversion, diversion._stream)


def _swap(name: str, old: object, new: object) -> None:
    # The user's threads may replace the stream too, and no call comes between the test and the store.
    streams = vars(sys)
    if old is not None and streams[name] is old:
        streams[name] = new

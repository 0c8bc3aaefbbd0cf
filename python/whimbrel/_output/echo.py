"""Shows in a client's process what its tasks write: in order, and once.

Clients import this as they start, so it imports nothing that they do not, and starts no event loop.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from whimbrel import _core, _current

EVENT, STDOUT, STDERR = 0, 1, 2
_MOST_REMEMBERED = 100_000

_lock = threading.RLock()
# The pieces that were shown while several clients were open here, since each may be sent them.
_shown: dict[tuple[int, int], None] = {}
_warned: dict[Any, Any] = {}
_erasers: list[Callable[[], None]] = []


def destination(descriptor: int) -> tuple[str, int, int] | None:
    """The same for all processes whose stream is one terminal, pipe or file."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return os.uname().nodename, status.st_dev, status.st_ino


def draw_below(draw: Callable[[], None], erase: Callable[[], None] | None) -> None:
    """Calls ``draw`` between two pieces of output, and ``erase`` before the next, so that they do not mix."""
    with _lock:
        _erase()
        draw()
        if erase is not None:
            _erasers.append(erase)


def _erase() -> None:
    while _erasers:
        _erasers.pop()()


class Echo:
    """Listens for one client. Without ``hears_everyone`` it leaves out what all clients are sent."""

    def __init__(self, connection: _core.Connection, hears_everyone: bool) -> None:
        self._feed = _core.OutputFeed(connection)
        self._hears_everyone = hears_everyone
        self._is_showing = self._is_closed = False
        # `Thread.start` would wait for it to run.
        _thread.start_new_thread(_core.run_past_exit, (self._listen,))

    def catch_up(self) -> None:
        """Returns once all that has arrived is shown."""
        if self._feed.has_unread() or self._is_showing:
            with _lock:
                self._is_showing = True
                try:
                    for piece, descriptor, data, to_everyone in self._feed.take():
                        wanted = not self._is_closed and (self._hears_everyone or not to_everyone)
                        if wanted and _is_new(piece):
                            _show(descriptor, data)
                finally:
                    self._is_showing = False

    def close(self) -> None:
        """Shows what has arrived, and nothing later."""
        self.catch_up()
        self._is_closed = True

    def _listen(self) -> None:
        while self._feed.wait():
            self.catch_up()


def _is_new(piece: tuple[int, int]) -> bool:
    if piece in _shown:
        return False
    if len(_current.open_clients) > 1:
        if len(_shown) >= _MOST_REMEMBERED:
            for old in list(_shown)[: _MOST_REMEMBERED // 2]:
                del _shown[old]
        _shown[piece] = None
    return True


def _show(descriptor: int, data: bytes) -> None:
    try:
        _erase()
        if descriptor != EVENT:
            _write(descriptor, data.decode(errors="replace"))
        elif not data or (event := _core.loads(data))["destination"] == destination(event["descriptor"]):
            pass
        elif "warning" in event:
            _warn(event)
        else:
            _write(event["descriptor"], event["text"])
    except BrokenPipeError:
        pass
    except Exception:
        import logging

        logging.getLogger("whimbrel").exception("showing the output of a task raised")


def _write(descriptor: int, text: str) -> None:
    if (file := sys.stdout if descriptor == STDOUT else sys.stderr) is not None:
        file.write(text)
        file.flush()


def _warn(event: dict[str, Any]) -> None:
    import warnings

    try:
        message, category = _core.loads(event["warning"])
    except Exception:
        message, category = event["text"], UserWarning
    file, line, module = event["place"]
    if len(_warned) > _MOST_REMEMBERED:
        _warned.clear()
    warnings.warn_explicit(message, category, file, line, module, _warned)


# Registered after the handler that closes the clients, so it runs before that.
@atexit.register
def _close_all() -> None:
    for client in list(_current.open_clients):
        if client._echo is not None:
            client._echo.close()


def _start_afresh() -> None:
    global _lock
    _lock = threading.RLock()
    _erasers.clear()


os.register_at_fork(after_in_child=_start_afresh)

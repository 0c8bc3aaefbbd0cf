"""Shows in a client's process what tasks gave to ``print`` and ``warn``: in order, and once.

Clients import this as they start, so it imports nothing that they do not, and starts no event loop.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import os
import sys
import threading
from typing import Any

from whimbrel import _core, _current
from whimbrel._coordination.calls import finish
from whimbrel._steps import run_blocking

TOPIC = "whimbrel-output"
STDOUT, STDERR = 1, 2
# Closing waits this long for the last of the output.
_CLOSE_PATIENCE_S = 1.0
# As many as the scheduler keeps of a topic.
_MOST_REMEMBERED = 10_000

_lock = threading.RLock()
# The cluster and number of each event that was shown, since several clients here may be sent it.
_shown: dict[tuple[str, int], None] = {}
_warned: dict[Any, Any] = {}


def destination(descriptor: int) -> tuple[str, int, int] | None:
    """The same for all processes whose stream is one terminal, pipe or file."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return os.uname().nodename, status.st_dev, status.st_ino


class Echo:
    """Listens for one client, without making it wait."""

    def __init__(self, coordinator: _core.Coordinator, cluster: str) -> None:
        self._coordinator, self._cluster = coordinator, cluster
        self._start = coordinator.call("listen", TOPIC, None)
        self._seen: int | None = None
        self._closed = False
        self._stopping = False
        self._call: _core.Call | None = None
        # `Thread.start` would wait for it to run.
        _thread.start_new_thread(_core.run_past_exit, (self._listen,))

    def close(self) -> None:
        """Shows what has been logged by now, and nothing later."""
        # Ending the listener's call spares it an error, and the imports that making one takes.
        with _lock:
            self._stopping = True
            if self._call is not None:
                self._call.abandon()
        with contextlib.suppress(Exception):
            self._show_next(0, _CLOSE_PATIENCE_S)
        with _lock:
            self._closed = True

    def _listen(self) -> None:
        # A call fails when the connection has ended, of which the client's own calls tell.
        with contextlib.suppress(Exception):
            while not self._stopping:
                self._show_next(None, None)

    def _show_next(self, wait_s: float | None, patience_s: float | None) -> None:
        if (seen := self._seen) is None:
            seen = self._start.answer().wait(patience_s)
            self._start.accept()
        with _lock:
            if self._stopping and wait_s is None:
                return
            call = self._call = self._coordinator.call("listen", TOPIC, seen)
        events = run_blocking(finish(call, wait_s), patience_s)
        with _lock:
            for number, _, payload in () if self._closed else events or ():
                self._seen = max(number, self._seen or 0)
                if (self._cluster, number) not in _shown:
                    _shown[self._cluster, number] = None
                    if len(_shown) > _MOST_REMEMBERED:
                        del _shown[next(iter(_shown))]
                    _show(payload)


def _show(payload: bytes) -> None:
    try:
        _, event = _core.loads(payload)
        if event["destination"] == destination(event["descriptor"]):
            return
        if "warning" in event:
            _warn(event)
        else:
            file = sys.stdout if event["descriptor"] == STDOUT else sys.stderr
            print(event["text"], end="", file=file, flush=True)
    except Exception:
        import logging

        logging.getLogger("whimbrel").exception("showing the output of a task raised")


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


os.register_at_fork(after_in_child=_start_afresh)

"""The one thread that calls futures' callbacks. It runs only while some are due or waiting."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from whimbrel import _core

if TYPE_CHECKING:
    from whimbrel._future import Future


class _Caller:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watcher: _core.Watcher[tuple[Future[Any], Callable[[Future[Any]], object]]] = _core.Watcher()
        self._running = False

    def add(self, future: Future[Any], callback: Callable[[Future[Any]], object]) -> None:
        self._watcher.add(future, (future, callback))
        with self._lock:
            if not self._running:
                threading.Thread(
                    target=_core.run_past_exit, args=(self._serve,), name="whimbrel-callbacks", daemon=True
                ).start()
                self._running = True

    def _serve(self) -> None:
        while True:
            self._call_due()
            with self._lock:
                if not self._watcher:
                    self._running = False
                    return
            self._watcher.changed().wait()

    def _call_due(self) -> None:
        for future, callback in self._watcher.take():
            # Closing the clients at exit cancels their futures, which is nothing to report.
            if sys.is_finalizing() or (not threading.main_thread().is_alive() and future.cancelled()):
                continue
            try:
                callback(future)
            except BaseException:
                import logging

                logging.getLogger("whimbrel").exception("the callback %r of %r raised", callback, future)


_caller = _Caller()


def call_when_done(future: Future[Any], callback: Callable[[Future[Any]], object]) -> None:
    if not callable(callback):
        raise TypeError(f"a callback must be callable, not {callback!r}")
    _caller.add(future, callback)


def _start_afresh() -> None:
    global _caller
    _caller = _Caller()


os.register_at_fork(after_in_child=_start_afresh)

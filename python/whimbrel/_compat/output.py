"""``print`` and ``warn``, which from a task also reach the clients, as events."""

from __future__ import annotations

import builtins
import contextlib
import sys
import warnings
from typing import Any, TextIO

from whimbrel import _core, _current
from whimbrel._compat.echo import STDERR, STDOUT, TOPIC, destination


def print(
    *args: object,
    sep: str | None = " ",
    end: str | None = "\n",
    file: TextIO | None = None,
    flush: bool = False,
) -> None:
    """The built-in ``print``. What a task prints to its standard output or error, clients print too."""
    texts = list(map(str, args))
    builtins.print(*texts, sep=sep, end=end, file=file, flush=flush)
    descriptor = STDOUT if file is None or file is sys.stdout else STDERR if file is sys.stderr else None
    if descriptor is not None and (worker := _current._running_worker()) is not None:
        text = (" " if sep is None else sep).join(texts) + ("\n" if end is None else end)
        _send(worker, descriptor, text=text)


def warn(
    message: str | Warning,
    category: type[Warning] | None = UserWarning,
    stacklevel: int = 1,
    source: Any = None,
) -> None:
    """``warnings.warn``. What a task warns of, clients warn of too, under their own filters."""
    warnings.warn(message, category, stacklevel + 1, source)
    if (worker := _current._running_worker()) is None:
        return
    frame = sys._getframe(1)
    for _ in range(stacklevel - 1):
        frame = frame.f_back or frame
    try:
        warning = _core.dumps((message, category or UserWarning))
    except Exception:
        warning = b""
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "<string>")
    _send(worker, STDERR, text=str(message), warning=warning, place=place)


def _send(worker: Any, descriptor: int, **fields: object) -> None:
    # It is on the worker's stream already, and a task must not fail because a scheduler would not take it.
    with contextlib.suppress(Exception):
        worker.log_event(TOPIC, {"descriptor": descriptor, "destination": destination(descriptor), **fields})

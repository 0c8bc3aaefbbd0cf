"""``print`` and ``warn``, which from a worker reach every client."""

from __future__ import annotations

import builtins
import sys
import warnings
from typing import Any, TextIO

from whimbrel import _core, _current
from whimbrel._output.diversion import Diversion
from whimbrel._output.echo import STDERR, STDOUT, destination


def print(
    *args: object,
    sep: str | None = " ",
    end: str | None = "\n",
    file: TextIO | None = None,
    flush: bool = False,
) -> None:
    """The built-in ``print``. What a task prints to its standard output or error, all clients print."""
    descriptor = STDOUT if file is None or file is sys.stdout else STDERR if file is sys.stderr else None
    if descriptor is None or (link := _link()) is None:
        return builtins.print(*args, sep=sep, end=end, file=file, flush=flush)
    text = (" " if sep is None else sep).join(map(str, args)) + ("\n" if end is None else end)
    if _reaches_a_client(descriptor):
        return _core.tell_clients(link, descriptor, text.encode(errors="backslashreplace"))
    builtins.print(text, end="", file=file, flush=flush)
    _send(link, descriptor, True, text=text)


def warn(
    message: str | Warning,
    category: type[Warning] | None = UserWarning,
    stacklevel: int = 1,
    source: Any = None,
) -> None:
    """``warnings.warn``. What a task warns of, all clients warn of, under their own filters."""
    link = _link()
    is_shown = link is None or not _reaches_a_client(STDERR)
    if is_shown:
        warnings.warn(message, category, stacklevel + 1, source)
    if link is None:
        return
    frame = sys._getframe(1)
    for _ in range(stacklevel - 1):
        frame = frame.f_back or frame
    try:
        warning = _core.dumps((message, category or UserWarning))
    except Exception:
        warning = b""
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "<string>")
    _send(link, STDERR, is_shown, text=str(message), warning=warning, place=place)


def _reaches_a_client(descriptor: int) -> bool:
    """Whether what is written to that stream here would, so that the client would hear of it twice."""
    stream: object = sys.stdout if descriptor == STDOUT else sys.stderr
    if isinstance(stream, Diversion):
        return _core.write_as_task(descriptor, "")
    return _core.captures_output(descriptor) and stream in (sys.__stdout__, sys.__stderr__)


def _link() -> _core.ExecutorLink | None:
    worker = _current._running_worker()
    return None if worker is None else worker._executor.link


def _send(link: _core.ExecutorLink, descriptor: int, is_shown: bool, **fields: object) -> None:
    """What ``is_shown`` here already, a client whose stream goes to the same place leaves out."""
    event = {"descriptor": descriptor, "destination": destination(descriptor) if is_shown else None, **fields}
    _core.tell_clients(link, None, _core.dumps(event))

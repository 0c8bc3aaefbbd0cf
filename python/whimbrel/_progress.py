"""``progress``: bars in a terminal, or in a notebook."""

from __future__ import annotations

import contextlib
import shutil
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from whimbrel import _html
from whimbrel._errors import ClosedClientError
from whimbrel._future import Future, Key, futures_of
from whimbrel._options import Duration, seconds, whole_number
from whimbrel._output.echo import draw_below

if TYPE_CHECKING:
    from whimbrel._core import Connection, _TaskInfo

_LINES = 12
_NARROWEST_BAR = 10
# No question about tasks holds the scheduler for long.
_KEYS_AT_ONCE = 2000
# Each level of a graph takes a round trip. One that is deeper is read whole.
_LEVELS = 200
# Asking how tasks stand takes the scheduler's time, so the pause after it is this many times as long.
_PAUSE_RATIO = 10
_UNFINISHED = ("waiting", "queued", "processing")
_OUTCOMES = {"finished": "done", "error": "failed", "cancelled": "cancelled"}

# For each group, how many tasks there are ("all"), and how many have ended in each way.
Tally = dict[str, Counter[str]]


def progress(
    *futures: Any,
    notebook: bool | None = None,
    multi: bool = True,
    complete: bool = True,
    group_by: Callable[[Key], str] | str | None = "prefix",
    interval: Duration = "100ms",
    width: int = 40,
) -> None:
    """Shows how far these futures, persisted collections or jobs have come.

    In a terminal it returns when all have ended. In a notebook it returns at once, and the bars go on
    moving. There is a bar for each function, or for what ``group_by`` makes of each key; with
    ``multi=False`` there is one. ``complete`` counts the tasks behind the futures too.
    """
    if isinstance(group_by, str) and group_by != "prefix":
        raise NotImplementedError(f"progress(group_by={group_by!r}): give 'prefix', or a function of a key")
    if not multi:
        group_by = lambda _: "tasks"  # noqa: E731
    found = futures_of(futures)
    tallies = _tallies(found, complete, group_by if callable(group_by) else None, seconds(interval) or 0)
    if _is_notebook() if notebook is None else notebook:
        _show_in_notebook(tallies)
    else:
        _show_in_terminal(tallies, whole_number(width, "width", 1))


def _describe(connection: Connection, keys: Iterable[Key]) -> dict[Key, _TaskInfo]:
    """Those of the tasks that the scheduler knows."""
    wanted = list(keys)
    parts = (wanted[start : start + _KEYS_AT_ONCE] for start in range(0, len(wanted), _KEYS_AT_ONCE))
    return {task["key"]: task for part in parts for task in connection.tasks(part).wait()}


def _add_ancestors(connection: Connection, known: dict[Key, _TaskInfo]) -> None:
    level, depth = dict(known), 0
    everything: dict[Key, _TaskInfo] = {}
    while keys := {key for task in level.values() for key in task["inputs"] if key not in known}:
        if (depth := depth + 1) == _LEVELS:
            everything = {task["key"]: task for task in connection.tasks(None).wait()}
        if depth < _LEVELS:
            level = _describe(connection, keys)
        else:
            level = {key: everything[key] for key in keys if key in everything}
        known.update(level)


def _tallies(
    futures: list[Future[Any]], complete: bool, group_of: Callable[[Key], str] | None, interval: float
) -> Iterator[Tally]:
    """Yields how things stand, until every future has ended."""
    tally: Tally = defaultdict(Counter)
    if not futures:
        yield tally
        return
    connection, pending = futures[0].client._connection, {future.key: future for future in futures}
    known = _describe(connection, pending)
    if complete:
        _add_ancestors(connection, known)
    behind = known.keys() - pending.keys()
    groups = {}
    for key in [*sorted(behind, key=str), *pending]:
        name = known[key]["function"] if key in known else str(key).rpartition("-")[0] or str(key)
        groups[key] = tally[str(group_of(key)) if group_of else name]
        groups[key]["all"] += 1

    while True:
        began = time.monotonic()
        for key, future in list(pending.items()):
            if outcome := _OUTCOMES.get(future.status or ""):
                groups[key][outcome] += 1
                del pending[key]
        states = {key: task["status"] for key, task in _describe(connection, behind).items()}
        for key in [key for key in behind if states.get(key) not in _UNFINISHED]:
            groups[key]["failed" if states.get(key) == "erred" else "done"] += 1
            behind.remove(key)
        yield tally
        if not pending:
            return
        time.sleep(max(interval, _PAUSE_RATIO * (time.monotonic() - began)))


def _rows(tally: Tally, began: float) -> Iterator[tuple[str, int, int, str]]:
    """Each bar's name, its ended and total tasks, and the words after it."""
    groups = list(tally.items())
    if len(groups) > _LINES:
        rest = groups[_LINES - 1 :]
        groups[_LINES - 1 :] = [(f"{len(rest)} others", sum((counts for _, counts in rest), Counter[str]()))]
    for name, counts in groups:
        words = [f"{counts['done']:,} / {counts['all']:,}"]
        words += [f"{counts[outcome]:,} {outcome}" for outcome in ("failed", "cancelled") if counts[outcome]]
        if name == groups[-1][0]:
            words.append(f"{time.monotonic() - began:.1f} s")
        yield name, counts.total() - counts["all"], counts["all"], ", ".join(words)


def _lines(tally: Tally, began: float, width: int, columns: int = sys.maxsize) -> list[str]:
    """To fit the columns, the bars give way first, then the names."""
    rows = list(_rows(tally, began))
    names = max((len(name) for name, *_ in rows), default=0)
    room = columns - max((len(after) for *_, after in rows), default=0) - len(" [] ")
    width = min(width, max(room - names, _NARROWEST_BAR))
    names = min(names, max(room - width, 1))
    lines = (
        f"{name:{names}.{names}} [{'#' * (width * ended // total):{width}}] {after}"
        for name, ended, total, after in rows
    )
    return ["".join(char if char.isprintable() else "?" for char in line[:columns]) for line in lines]


def _show_in_terminal(tallies: Iterator[Tally], width: int) -> None:
    """Where standard output is no terminal, only the last state is written."""
    began, out = time.monotonic(), sys.stdout
    lines: list[str] = []
    if not out.isatty():
        [last] = deque(tallies, maxlen=1)
        out.writelines(f"{line}\n" for line in _lines(last, began, width))
        return

    def draw(fresh: list[str]) -> None:
        lines[:] = fresh
        # Lines are not wrapped, since that would throw out the count of lines to go back by.
        out.write("".join(["\x1b[?7l", *(f"{line}\n" for line in lines), "\x1b[?7h"]))
        out.flush()

    def erase() -> None:
        out.write("\x1b[F" * len(lines) + "\x1b[J")
        out.flush()

    try:
        for tally in tallies:
            columns = shutil.get_terminal_size().columns - 1
            draw_below(partial(draw, _lines(tally, began, width, columns)), erase)
    finally:
        draw_below(partial(draw, list(lines)), None)


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _show_in_notebook(tallies: Iterator[Tally]) -> None:
    from IPython.display import HTML, display

    began = time.monotonic()

    def picture(tally: Tally) -> Any:
        rows = _rows(tally, began)
        return HTML(_html.table((name, _html.bar(ended, total), words) for name, ended, total, words in rows))

    handle = display(picture(next(tallies)), display_id=True)

    def follow() -> None:
        with contextlib.suppress(ClosedClientError):
            for tally in tallies:
                handle.update(picture(tally))

    threading.Thread(target=follow, name="whimbrel-progress", daemon=True).start()

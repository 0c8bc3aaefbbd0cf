"""``progress``: bars in a terminal, or in a notebook."""

from __future__ import annotations

import contextlib
import shutil
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from whimbrel import _html
from whimbrel._errors import ClosedClientError
from whimbrel._future import Future, Key, futures_of
from whimbrel._jobs.job import Job
from whimbrel._options import Duration, seconds, whole_number

_LINES = 12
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
    found = futures_of([part.futures if isinstance(part, Job) else part for part in futures])
    tallies = _tallies(found, complete, group_by if callable(group_by) else None, seconds(interval) or 0)
    if _is_notebook() if notebook is None else notebook:
        _show_in_notebook(tallies)
    else:
        _show_in_terminal(tallies, whole_number(width, "width", 1))


def _tallies(
    futures: list[Future[Any]], complete: bool, group_of: Callable[[Key], str] | None, interval: float
) -> Iterator[Tally]:
    """Yields how things stand, until every future has ended."""
    tally: Tally = defaultdict(Counter)
    if not futures:
        yield tally
        return
    connection, pending = futures[0].client._connection, {future.key: future for future in futures}
    known = {task["key"]: task for task in connection.tasks(list(pending)).wait()}
    behind: set[Key] = set()
    if complete and (found := [key for task in known.values() for key in task["inputs"]]):
        known = {task["key"]: task for task in connection.tasks(None).wait()}
        while found:
            if (key := found.pop()) in known and key not in behind and key not in pending:
                behind.add(key)
                found += known[key]["inputs"]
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
        states = (
            {task["key"]: task["status"] for task in connection.tasks(list(behind)).wait()} if behind else {}
        )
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


def _show_in_terminal(tallies: Iterator[Tally], width: int) -> None:
    """Where standard output is no terminal, only the last state is written."""
    began, drawn, is_terminal = time.monotonic(), 0, sys.stdout.isatty()
    lines: list[str] = []
    for tally in tallies:
        rows = list(_rows(tally, began))
        widest = max((len(row[0]) for row in rows), default=0)
        lines = [
            f"{name:{widest}} [{'#' * (width * ended // total):{width}}] {words}"
            for name, ended, total, words in rows
        ]
        lines = ["".join(char if char.isprintable() else "?" for char in line) for line in lines]
        if is_terminal:
            # A line that wrapped would throw out the count of lines to go back by.
            columns = shutil.get_terminal_size().columns - 1
            print(
                "\x1b[F" * drawn, *(f"{line[:columns]}\x1b[K\n" for line in lines), sep="", end="", flush=True
            )
            drawn = len(lines)
    if lines and not is_terminal:
        print(*lines, sep="\n")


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

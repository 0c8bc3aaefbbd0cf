"""Logs as text: a task's, and those of schedulers and workers."""

from __future__ import annotations

import time

from whimbrel._output.echo import STDERR, STDOUT

# Each part has its descriptor, or 0 for a note on what was left out.
Parts = list[tuple[int, bytes]]


class Log(str):
    """Text that a notebook shows with its line breaks."""

    def _repr_html_(self) -> str:
        import html

        return f"<pre>{html.escape(self)}</pre>"


class Logs(dict[str, Log]):
    """Logs by whose they are."""

    def _repr_html_(self) -> str:
        import html

        return "".join(
            f"<details><summary>{html.escape(name)}</summary>{log._repr_html_()}</details>"
            for name, log in self.items()
        )


class AttemptLog(Log):
    """What one attempt wrote. ``stdout`` and ``stderr`` have each stream alone."""

    worker: str
    stdout: str
    stderr: str


class TaskLog(Log):
    """What a task wrote, in order. ``attempts`` has each attempt that wrote, oldest first."""

    attempts: list[AttemptLog]
    stdout: str
    stderr: str


def task_log(attempts: list[tuple[str, Parts]]) -> TaskLog:
    def text(parts: Parts, *left_out: int) -> str:
        return b"".join(data for stream, data in parts if stream not in left_out).decode(errors="replace")

    logs = []
    for worker, parts in attempts:
        logs.append(log := AttemptLog(text(parts)))
        log.worker, log.stdout, log.stderr = worker, text(parts, STDERR), text(parts, STDOUT)
    whole = TaskLog("".join(logs))
    whole.attempts = logs
    whole.stdout, whole.stderr = "".join(log.stdout for log in logs), "".join(log.stderr for log in logs)
    return whole


def newest_first(lines: list[tuple[float, str, str]], author: str, n: int | None) -> list[tuple[str, str]]:
    """The level and text of the last ``n`` lines."""

    def stamp(time_s: float) -> str:
        return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(time_s))},{int(time_s % 1 * 1000):03}"

    return [
        (level, f"{stamp(time_s)} - whimbrel.{author} - {level} - {message}")
        for time_s, level, message in lines[::-1][: n or None]
    ]

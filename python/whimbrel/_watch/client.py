"""The client's methods that read the scheduler's history."""

from __future__ import annotations

import os
import warnings
from typing import Any, Literal

from whimbrel._client.queries import Queries
from whimbrel._future import Future, Key
from whimbrel._options import seconds
from whimbrel._steps import Steps

Plot = bool | Literal["save"]

# The state that a task enters with each event, in Dask's words. A copy changes none.
_STATES = {
    "submitted": "waiting",
    "started": "processing",
    "finished": "memory",
    "failed": "erred",
    "stopped": "waiting",
    "lost": "released",
    "cancelled": "erred",
    "retried": "waiting",
}


class Figure:
    """The dashboard as it stood, in one HTML document. A notebook shows it."""

    def __init__(self, html: str) -> None:
        self.html = html

    def _repr_html_(self) -> str:
        from html import escape

        style = "width: 100%; height: 600px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(self.html)}"></iframe>'


class Watching(Queries):
    def get_task_stream(
        self,
        start: float | str | None = None,
        stop: float | str | None = None,
        count: int | None = None,
        plot: Plot = False,
        filename: str | os.PathLike[str] = "task-stream.html",
        bokeh_resources: None = None,
    ) -> Any:
        """A record of each of the last 100,000 attempts that finished or failed, in the order of their ends.

        ``start`` and ``stop`` are Unix times, or times before now such as ``"60s"``. ``count`` takes that
        many after ``start``, or else before ``stop``; it is ignored with both. With ``plot``, it returns a
        figure too, which ``plot="save"`` writes to ``filename``.

        >>> with Client(n_workers=1) as client:
        ...     _ = client.submit(abs, -1, key="one").result()
        ...     [(record["key"], record["status"]) for record in client.get_task_stream()]
        [('one', 'OK')]
        """
        if bokeh_resources is not None:
            raise NotImplementedError("bokeh_resources is not supported: the figure is plain HTML")
        check_plot(plot)

        def steps() -> Steps[Any]:
            now = (yield from self._inspect("mark"))["now"]
            since, until = _moment(start, now, "start"), _moment(stop, now, "stop")
            records = yield from self._attempts(since=since, until=until)
            if count is not None and stop is None and start is not None:
                records = records[: max(0, count)]
            elif count is not None and start is None:
                records = records[max(0, len(records) - count) :]
            if not plot:
                return records
            first = min((record["startstops"][0]["start"] for record in records), default=now)
            return records, (yield from self._figure(first, plot, filename))

        return self._run(steps())

    def story(self, *keys_or_stimuli: Key | Future[Any], on_error: str = "raise") -> Any:
        """What is remembered of these tasks, in order of time.

        Each entry is ``("scheduler", key, from_state, to_state, {}, event, time)``, as in Dask. The event
        is in words, such as ``"started on worker 0"``. No worker is asked, so ``on_error`` has nothing to
        ignore.
        """
        if on_error not in ("raise", "ignore"):
            raise ValueError(f"on_error={on_error!r} must be 'raise' or 'ignore'")
        keys = dict.fromkeys(key.key if isinstance(key, Future) else key for key in keys_or_stimuli)

        def steps() -> Steps[list[tuple[Any, ...]]]:
            entries = []
            for key in keys:
                state = "released"
                for event in (yield from self._inspect("story", key=key)):
                    before, state = state, _STATES.get(event["event"], state)
                    words = event["event"] + (f" on worker {event['worker']}" if event["worker"] else "")
                    words += f": {event['detail']}" if event["detail"] else ""
                    entries.append(("scheduler", key, before, state, dict[str, str](), words, event["at"]))
            return sorted(entries, key=lambda entry: entry[-1])

        return self._run(steps())

    def _fetch(self, path: str, **parameters: object) -> Steps[str]:
        from urllib.parse import urlencode

        query = urlencode({name: value for name, value in parameters.items() if value is not None})
        text: str = yield self._connection.inspect(f"{path}?{query}")
        return text

    def _inspect(self, path: str, **parameters: object) -> Steps[Any]:
        import json

        return json.loads((yield from self._fetch(path, **parameters)))

    def _attempts(
        self, since: float | None = None, until: float | None = None, after: int | None = None
    ) -> Steps[list[dict[str, Any]]]:
        """``after`` is how many attempts had ended before those that are wanted."""
        answer = yield from self._inspect("attempts", since=since, until=until, offset=after)
        if after is not None and answer["missed"]:
            message = f"the task stream lacks its first {answer['missed']} attempts: only the latest are kept"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return [_record(*row) for row in answer["attempts"]]

    def _figure(self, since: float, plot: Plot, filename: str | os.PathLike[str]) -> Steps[Figure]:
        figure = Figure((yield from self._fetch("report", since=since)))
        if plot == "save":
            with open(filename, "w", encoding="utf-8") as file:
                file.write(figure.html)
        return figure


def check_plot(plot: object) -> None:
    if plot not in (False, True, "save"):
        raise ValueError(f"plot={plot!r} must be False, True or 'save'")


def _moment(value: float | str | None, now: float, name: str) -> float | None:
    if isinstance(value, str):
        return max(0.0, now - (seconds(value, name) or 0.0))
    return None if value is None else max(0.0, float(value))


def _record(
    key: str,
    is_literal: bool,
    worker: str,
    lane: int,
    start: float,
    stop: float,
    size: int,
    error: str | None,
) -> dict[str, Any]:
    from ast import literal_eval

    return {
        "key": literal_eval(key) if is_literal else key,
        "worker": worker,
        "thread": lane,
        "startstops": ({"action": "compute", "start": start, "stop": stop},),
        **(
            {"status": "OK", "nbytes": size}
            if error is None
            else {"status": "error", "exception_text": error}
        ),
    }

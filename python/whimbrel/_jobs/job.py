"""The handle on a job, and the mapping of a cluster's jobs."""

from __future__ import annotations

import functools
import html
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from whimbrel import _core
from whimbrel._errors import ClosedClientError
from whimbrel._jobs.causes import causes
from whimbrel._jobs.identity import Identities
from whimbrel._jobs.pinning import pin
from whimbrel._options import Duration, seconds, whole_number
from whimbrel._steps import Steps, just

if TYPE_CHECKING:
    from whimbrel._client import Client
    from whimbrel._future import Future

_STATES = ("finished", "failed", "cancelled", "running", "pending")
_COLUMNS = ["key", "arguments", "state", "result", "error", "duration", "worker"]
_REPR_PATIENCE_S = 2


class Job:
    """A named map that the scheduler holds until it is forgotten. ``Client.job`` starts one.

    ``futures`` and ``to_pandas`` cover the rows that were given to ``Client.job``, in their order, or
    all that the job had when it was taken from ``Client.jobs``. The rest is about the whole job.
    """

    def __init__(self, client: Client, handle: _core.Job) -> None:
        self.client = client
        self._handle = handle

    @property
    def name(self) -> str:
        return self._handle.name

    @functools.cached_property
    def futures(self) -> list[Future[Any]]:
        """A future for each row, which ends once the row's result is saved."""
        return self._handle.futures(self.client._connection)

    def info(self) -> Any:
        """A dict with the job's ``state``, and how many of its ``rows`` are in each state."""
        return self.client._run(just(self._handle.info(False)))

    def wait(self, timeout: Duration | None = None) -> Any:
        """Waits until every row has finished, failed or been cancelled, and returns ``info()``."""
        return self.client._run(just(self._handle.info(True)), timeout=seconds(timeout))

    def to_pandas(self) -> Any:
        """A DataFrame of the rows as they stand. Results come from the scheduler, so it needs no worker."""
        return self.client._run(self._frame())

    def _frame(self) -> Steps[Any]:
        import pandas

        rows = yield self._handle.rows()
        columns = dict(zip(_COLUMNS, zip(*rows, strict=True), strict=False))
        frame = {name: pandas.Series(columns.get(name, ()), dtype=object) for name in _COLUMNS}
        for name in ("arguments", "result"):
            # A missing result would turn whole numbers into floats, which are not exact.
            if set(map(type, frame[name])) in ({int}, {bool}, {float}, {float, type(None)}):
                frame[name] = pandas.Series(columns[name])
        frame["duration"] = frame["duration"].astype(float)
        return pandas.DataFrame(frame)[[*_COLUMNS[1:], "key"]]

    def errors(self) -> Any:
        """Why rows failed: see ``Client.errors``."""
        return self.client._run(causes(self._handle.errors()))

    def retry(self, fn: Callable[..., Any] | None = None) -> Any:
        """Runs the failed and cancelled rows again, keeps the results of the others, and returns the job.

        With ``fn``, that becomes the job's function, and rows that have not ended start over with it.
        """
        if fn is not None and not callable(fn):
            raise TypeError(f"fn must be callable, not {fn!r}")
        return self.client._run(self._after(self._handle.retry(self.client._connection, pin(fn))))

    def _after(self, operation: _core.Operation[None]) -> Steps[Job]:
        yield operation
        self.__dict__.pop("futures", None)
        return self

    def cancel(self) -> Any:
        """Cancels the rows that have not ended, and stops those that are running. Results are kept."""
        return self.client._run(just(self._handle.cancel()))

    def forget(self) -> Any:
        """Cancels the job and deletes its results, which frees its name."""
        return self.client._run(just(self._handle.forget()))

    def _standing(self) -> tuple[str, dict[str, Any] | None]:
        try:
            info = self._handle.info(False).wait(_REPR_PATIENCE_S)
        except (ClosedClientError, OSError, RuntimeError) as error:
            return str(error), None
        counts = ", ".join(f"{info[state]} {state}" for state in _STATES if info[state])
        return counts or "no rows", info

    def __repr__(self) -> str:
        return f"<Job {self.name!r}: {self._standing()[0]}>"

    def _repr_html_(self) -> str:
        text, info = self._standing()
        bar = ""
        if info is not None:
            ended = info["rows"] - info["pending"] - info["running"]
            function = html.escape(info["function"])
            bar = f'<code>{function}</code> <progress value="{ended}" max="{info["rows"]}"></progress> '
        return f"<div><b>Job {html.escape(self.name)}</b> {bar}{html.escape(text)}</div>"


class Jobs(Mapping[str, Job]):
    """A cluster's jobs by name, oldest first. It asks the scheduler each time, and blocks for the answer."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def __getitem__(self, name: str) -> Job:
        handle = _core.Job.find(self._client._connection, name).wait() if isinstance(name, str) else None
        if handle is None:
            raise KeyError(name)
        return Job(self._client, handle)

    def _names(self) -> list[str]:
        return _core.Job.names(self._client._connection).wait()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __repr__(self) -> str:
        return f"<Jobs: {self._names()}>"


def start(
    client: Client,
    name: str,
    fn: Callable[..., Any],
    rows: Iterable[Any],
    options: _core.Options,
    max_fails: int | None,
) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"the first argument of job is its name, not {name!r}")
    if not callable(fn):
        raise TypeError(f"the second argument of job must be callable, not {fn!r}")
    if hasattr(rows, "itertuples"):
        raise TypeError('the items of a DataFrame are its columns\nhint: pass rows.to_dict("records")')
    if isinstance(rows, str | bytes):
        raise TypeError("the items of a text are its letters\nhint: pass a list of rows")
    allowed = None if max_fails is None else whole_number(max_fails, "max_fails", 0)
    if type(rows) is tuple:
        rows = list(rows)
    identify = Identities(unchanging=type(rows) is list)
    started = _core.Job.start(client._connection, name, pin(fn), rows, identify, options, allowed)

    def steps() -> Steps[Job]:
        return Job(client, (yield started))

    return client._run(steps())

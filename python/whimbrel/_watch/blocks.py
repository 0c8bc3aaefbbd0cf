"""Context managers that collect what the cluster did while their block ran."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any, Self

from whimbrel._current import default_client, get_client
from whimbrel._steps import Steps, run_async, run_blocking
from whimbrel._watch.client import Figure, Plot, check_plot

if TYPE_CHECKING:
    from whimbrel._client import Client

_CODE_CHARACTERS = 20_000
_PACKED = (".gz", ".bz2", ".xz", ".lzma", ".lz4", ".zst", ".zip")


class _Block:
    """Marks the block's start by the scheduler's own clock and count, which no skew can shift."""

    client: Client
    _since: float
    _after: int

    def _begin(self) -> Steps[Self]:
        mark = yield from self.client._inspect("mark")
        self._since, self._after = mark["now"], mark["attempts"]
        return self

    def _end(self) -> Steps[None]:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return run_blocking(self._begin())

    def __exit__(self, *exception: object) -> None:
        run_blocking(self._end())

    async def __aenter__(self) -> Self:
        return await run_async(self._begin())

    async def __aexit__(self, *exception: object) -> None:
        await run_async(self._end())


class get_task_stream(_Block):
    """Collects in ``data`` what ``Client.get_task_stream`` gives of the attempts that end in the block.

    With ``plot``, ``figure`` shows them, and ``plot="save"`` writes it to ``filename``.
    """

    def __init__(
        self,
        client: Client | None = None,
        plot: Plot = False,
        filename: str | os.PathLike[str] = "task-stream.html",
    ) -> None:
        check_plot(plot)
        self.client = client or default_client()
        self.data: list[dict[str, Any]] = []
        self.figure: Figure | None = None
        self._plot, self._filename = plot, filename

    def _end(self) -> Steps[None]:
        self.data.extend((yield from self.client._attempts(after=self._after)))
        if self._plot:
            self.figure = yield from self.client._figure(self._since, self._plot, self._filename)


class performance_report(_Block):
    """Writes the dashboard, as it stands at the end of the block, to one HTML file that needs no cluster.

    A trace for Perfetto goes beside it, with ``.perfetto.json`` in place of ``.html``. ``stacklevel`` says
    which caller's source the report holds. A URL, or a name that asks for compression, is opened with
    fsspec and ``storage_options``.
    """

    def __init__(
        self,
        filename: str | os.PathLike[str] = "dask-report.html",
        stacklevel: int = 1,
        mode: str | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        if mode not in (None, "inline"):
            raise NotImplementedError(
                f"mode={mode!r} is not supported: a report always holds its scripts inline"
            )
        self.filename, self.mode, self.storage_options = filename, mode, storage_options or {}
        self._code = _source(max(1, stacklevel) + 1)

    def _begin(self) -> Steps[Self]:
        self.client = get_client()
        return super()._begin()

    def _end(self) -> Steps[None]:
        name = os.fspath(self.filename)
        page = yield from self.client._fetch("report", since=self._since)
        self._write(name, _with_code(page, self._code))
        stem, html, packing = name.rpartition(".html")
        trace = f"{stem}.perfetto.json{packing}" if html and "/" not in packing else f"{name}.perfetto.json"
        self._write(trace, (yield from self.client._fetch("perfetto", since=self._since)))

    def _write(self, name: str, text: str) -> None:
        if "://" in name or self.storage_options or name.endswith(_PACKED):
            import fsspec

            opened = fsspec.open(name, "w", compression="infer", encoding="utf-8", **self.storage_options)
        else:
            os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
            opened = open(name, "w", encoding="utf-8")  # noqa: SIM115
        with opened as file:
            file.write(text)


def _source(depth: int) -> str | None:
    """The source of the function or module that many calls up."""
    import inspect

    try:
        return inspect.getsource(sys._getframe(depth))[:_CODE_CHARACTERS]
    except (OSError, ValueError):
        return None


def _with_code(page: str, code: str | None) -> str:
    """Adds the answer "code" to those that the page holds."""
    import json

    opening = '<script type="application/json" id="recorded">{'
    return page.replace(opening, f'{opening}"code":' + json.dumps(code).replace("<", "\\u003c") + ",", 1)

"""Failures grouped by their cause, as ``client.errors`` gives them."""

from __future__ import annotations

import dataclasses
import html
import textwrap
from typing import Any

from whimbrel._steps import Steps


@dataclasses.dataclass(frozen=True)
class Cause:
    """The failures of one cause. ``error`` and ``traceback`` are those of the first."""

    count: int
    error: str
    arguments: list[str]
    """The arguments of up to five of the tasks, as text."""
    keys: list[Any]
    """The keys of those tasks."""
    traceback: str

    def _examples(self) -> list[str]:
        pairs = zip(self.keys, self.arguments, strict=True)
        return [f"{arguments}  ({key})" if arguments else str(key) for key, arguments in pairs]

    def __str__(self) -> str:
        details = [*(f"with {example}" for example in self._examples()), self.traceback.rstrip()]
        return f"{self.count} x {self.error}\n" + textwrap.indent("\n".join(details).rstrip(), "    ")


class Causes(list[Cause]):
    """A list of causes, the most frequent first, which prints as a report."""

    def to_pandas(self) -> Any:
        import pandas

        columns = [field.name for field in dataclasses.fields(Cause)]
        return pandas.DataFrame(map(dataclasses.astuple, self), columns=columns)

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self)) or "No task has failed."

    def _repr_html_(self) -> str:
        def row(cause: Cause) -> str:
            error, traceback = html.escape(cause.error), html.escape(cause.traceback)
            if traceback:
                error = f"<details><summary>{error}</summary><pre>{traceback}</pre></details>"
            examples = "<br>".join(f"<code>{html.escape(example)}</code>" for example in cause._examples())
            cells = (f'<td style="text-align: left">{cell}</td>' for cell in (cause.count, error, examples))
            return f"<tr>{''.join(cells)}</tr>"

        if not self:
            return f"<p>{self!r}</p>"
        header = "<tr><th>Count</th><th>Error</th><th>Example arguments</th></tr>"
        return f"<table>{header}{''.join(map(row, self))}</table>"


def causes(operation: Any) -> Steps[Causes]:
    found = yield operation
    return Causes(Cause(*fields) for fields in found)

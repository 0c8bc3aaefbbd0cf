"""What notebooks show. All text is escaped here, and colours are the notebook's own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from whimbrel import Future

_WORKERS_SHOWN = 50
_LEFT = 'style="text-align: left"'


class Markup(str):
    """Text that is HTML already."""


def text(value: object) -> str:
    return value if isinstance(value, Markup) else escape(str(value))


def table(rows: Iterable[Sequence[object]], head: Sequence[str] = ()) -> Markup:
    def line(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag} {_LEFT}>{text(cell)}</{tag}>" for cell in cells) + "</tr>"

    lines = [line(head, "th") if head else "", *(line(row, "td") for row in rows)]
    return Markup(f"<table>{''.join(lines)}</table>")


def panel(title: str, facts: Mapping[str, object], more: str = "") -> str:
    """Facts that are None or empty are left out."""
    known = [(name, value) for name, value in facts.items() if value not in (None, "")]
    return f"<div><b>{text(title)}</b>{table(known)}{more}</div>"


def bar(done: int, total: int) -> Markup:
    return Markup(f'<progress value="{done}" max="{max(total, 1)}" style="width: 20em"></progress>')


def _memory(size_bytes: int | None) -> str:
    return f"{size_bytes / 2**30:.2f} GiB" if size_bytes else "no limit"


def cluster_view(title: str, info: Mapping[str, Any], dashboard_link: str | None) -> str:
    """``info`` is as from ``Client.scheduler_info``."""
    address = escape(dashboard_link or "")
    link = address and Markup(f'<a href="{address}" target="_blank">{address.partition("?")[0]}</a>')
    facts = {
        "Scheduler": info["address"],
        "Dashboard": link,
        "Workers": info["n_workers"],
        "Threads": info["total_threads"],
        "Memory": _memory(info["total_memory"]) if info["n_workers"] else None,
    }
    workers = list(info["workers"].items())[:_WORKERS_SHOWN]
    rows = [(one["name"], where, one["nthreads"], _memory(one["memory_limit"])) for where, one in workers]
    listing = table(rows, ("Name", "Address", "Threads", "Memory"))
    return panel(title, facts, f"<details><summary>Workers</summary>{listing}</details>" if rows else "")


def future_view(future: Future[Any]) -> str:
    """It fetches nothing."""
    error = future._exception() if future.status == "error" else None
    facts = {
        "Key": future.key,
        "Status": future.status,
        "Type": future._known_type(),
        "Error": error and f"{type(error).__name__}: {error}",
    }
    return panel("Future", facts)

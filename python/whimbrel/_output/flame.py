"""A profile drawn as a flame graph, in HTML that needs no script."""

from __future__ import annotations

import html
import zlib
from typing import Any

_SAMPLE_S = 0.01
# Of the whole width.
_NARROWEST = 0.001
_BAR = "overflow:hidden;white-space:nowrap;color:#111;box-shadow:inset 0 0 0 1px #fff;text-indent:4px"


class FlameGraph:
    """A notebook shows it. Callers are above what they call, and width is running time."""

    def __init__(self, profile: dict[str, Any]) -> None:
        self._profile = profile

    def _repr_html_(self) -> str:
        bars = _draw(self._profile, self._profile["count"], self._profile["count"])
        return f'<div style="font:12px/22px monospace">{bars}</div>'

    def save(self, filename: str) -> None:
        """Writes it as a page."""
        with open(filename, "w", encoding="utf-8") as file:
            file.write(f'<!doctype html><meta charset="utf-8"><title>Profile</title>{self._repr_html_()}\n')


def _draw(node: dict[str, Any], parent_count: int, all_count: int) -> str:
    place = node["description"]
    name = f"{place['name'] or 'all tasks'} {node['count'] * _SAMPLE_S:.2f} s"
    title = f"{name}\n{place['filename']}:{place['line_number']}\n{place['line']}" if place["name"] else name
    wide = (child for child in node["children"].values() if child["count"] >= all_count * _NARROWEST)
    children = "".join([_draw(child, node["count"], all_count) for child in wide])
    colour = f"hsl({zlib.crc32(place['filename'].encode()) % 55},85%,72%)"
    return (
        f'<div style="width:{node["count"] / parent_count if parent_count else 1:.3%}">'
        f'<div title="{html.escape(title)}" style="{_BAR};background:{colour}">{html.escape(name)}</div>'
        f'<div style="display:flex">{children}</div></div>'
    )

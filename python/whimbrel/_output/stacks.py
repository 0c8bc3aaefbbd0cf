"""Stacks and profiles in the shapes that Dask gives them."""

from __future__ import annotations

import linecache
from collections.abc import Iterable
from typing import Any

# Its function, file, line, and the line at which the function begins.
Frame = tuple[str, str, int, int]
# The name of the task's function, the frames from the outermost, and how often they were seen.
Sample = tuple[str, list[Frame], int]


def describe(frame: Frame) -> str:
    function, file, line, _ = frame
    return f'  File "{file}", line {line}, in {function}\n\t{linecache.getline(file, line).lstrip()}'


def tree(samples: Iterable[Sample]) -> dict[str, Any]:
    """Counts by call path. A function is described by the line where it was seen most."""
    root = _node("root", ("", "", 0, 0))
    for function, frames, count in sorted(samples, key=lambda sample: -sample[2]):
        node = root
        node["count"] += count
        for frame in frames or [(function, "<built-in>", 0, 0)]:
            identifier = f"{frame[0]};{frame[1]};{frame[3]}"
            if identifier not in node["children"]:
                node["children"][identifier] = _node(identifier, frame)
            node = node["children"][identifier]
            node["count"] += count
    return root


def _node(identifier: str, frame: Frame) -> dict[str, Any]:
    function, file, line, _ = frame
    source = linecache.getline(file, line).lstrip()
    description = {"filename": file, "name": function, "line_number": line, "line": source}
    return {"count": 0, "children": {}, "identifier": identifier, "description": description}

"""The versions that decide whether a pickle from one process loads in another."""

from __future__ import annotations

import os
import sys

from whimbrel import _core

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

_PACKAGES = frozenset({"cloudpickle", "dask", "numpy", "pandas", "pyarrow", "tblib"})
_NAMED_WORKERS = 3


def installed() -> dict[str, str]:
    """Read from the names of the packages' metadata folders, which takes one listing and no import."""
    found = {"python": ".".join(map(str, sys.version_info[:3])), "whimbrel": _core.__version__}
    for folder in sys.path:
        try:
            names = os.listdir(folder or ".")
        except (OSError, TypeError):
            continue
        for name in names:
            if name.endswith((".dist-info", ".egg-info")):
                package, *rest = name.rpartition(".")[0].split("-")
                if rest and package.lower() in _PACKAGES:
                    found.setdefault(package.lower(), rest[0])
    return found


def describe_mismatch(workers: Mapping[str, Mapping[str, str]]) -> str | None:
    """How the workers differ from this process, or None if they agree.

    A package that only one side has is left out: code that needs it fails by naming it.
    """
    lines = []
    for package, own in installed().items():
        others: dict[str, list[str]] = {}
        for worker, theirs in workers.items():
            if _significant(package, theirs.get(package, own)) != _significant(package, own):
                others.setdefault(theirs[package], []).append(worker)
        if others:
            places = "; ".join(f"{version} on {_list(names)}" for version, names in sorted(others.items()))
            lines.append(f"  {package}: {own} here; {places}")
    if not lines:
        return None
    hint = "hint: install the same versions everywhere, or functions and values may not load"
    return "\n".join(["the client and its workers have different versions:", *lines, hint])


def _significant(package: str, version: str) -> list[str]:
    """Python's bytecode stays the same within a minor version."""
    return version.split(".")[:2] if package == "python" else [version]


def _list(names: list[str]) -> str:
    named, more = ", ".join(sorted(names)[:_NAMED_WORKERS]), len(names) - _NAMED_WORKERS
    return f"{named} and {more} more" if more > 0 else named

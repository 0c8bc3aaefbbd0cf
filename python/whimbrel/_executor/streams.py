"""``sys.stdout`` and ``sys.stderr`` of an executor process, which know the task that writes."""

from __future__ import annotations

import io
import sys

from whimbrel import _core
from whimbrel._imports import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Attributed(io.BufferedIOBase):
    """Keeps nothing back, so that no thread's bytes pass as another's and a crash loses none."""

    mode = "wb"

    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor, self.name = descriptor, name

    @property
    def raw(self) -> _Attributed:
        return self

    def write(self, data: Any) -> int:
        return _core.write_output(self._descriptor, data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        """Does nothing, since the tasks that follow need it too."""


def install(link: _core.ExecutorLink) -> None:
    if _core.attribute_output(link):
        when_imported("subprocess", _attribute_children)
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        binary: Any = _Attributed(descriptor, f"<{name}>")
        stream = io.TextIOWrapper(binary, "utf-8", "backslashreplace", write_through=True)
        stream.mode = "w"  # type: ignore[misc]
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _attribute_children() -> None:
    """Gives a process that would inherit the shared descriptors those of its own task."""
    import functools
    import subprocess

    plain = subprocess.Popen.__init__

    @functools.wraps(plain)
    def start(self: Any, *args: Any, **kwargs: Any) -> None:
        for position, descriptor, name in (4, 1, "stdout"), (5, 2, "stderr"):
            if len(args) <= position and kwargs.get(name) is None:
                kwargs[name] = _core.descriptor_for_child(descriptor)
        plain(self, *args, **kwargs)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign]

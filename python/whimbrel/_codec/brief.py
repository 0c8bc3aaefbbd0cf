"""Arguments as a short text, for people. It costs little however large they are, and never raises."""

from __future__ import annotations

import itertools
import reprlib
from typing import Any

_MAX_LETTERS = 200
_MAX_SHOWN_ITEMS = 12


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 3
        self.maxtuple = self.maxlist = self.maxset = self.maxfrozenset = _MAX_SHOWN_ITEMS
        self.maxstring = self.maxother = _MAX_LETTERS

    def repr_dict(self, x: dict[Any, Any], level: int) -> str:
        """In the order that it was written, which `reprlib` would sort."""
        shown = itertools.islice(x.items(), _MAX_SHOWN_ITEMS if level > 0 else 0)
        pairs = [f"{self.repr1(key, level - 1)}: {self.repr1(value, level - 1)}" for key, value in shown]
        return "{" + ", ".join(pairs + ["..."] * (len(x) > len(pairs))) + "}"

    def repr_bytes(self, x: bytes, level: int) -> str:
        return repr(x) if len(x) <= _MAX_LETTERS else f"<{len(x)} bytes>"

    repr_bytearray = repr_bytes

    def repr_instance(self, x: Any, level: int) -> str:
        shape = getattr(x, "shape", None)
        if isinstance(shape, tuple) and shape and not isinstance(x, type):
            return f"<{type(x).__name__} of shape {tuple(shape)}>"
        return " ".join(super().repr_instance(x, level).split())


_BRIEF = _Brief()


def brief(value: object) -> str:
    try:
        return _BRIEF.repr(value).encode(errors="backslashreplace").decode()
    except Exception:
        return f"<{type(value).__name__}>"


def brief_call(args: tuple[object, ...], kwargs: dict[str, object] | None) -> str:
    keywords = (f"{name}={brief(value)}" for name, value in (kwargs or {}).items())
    return ", ".join(itertools.islice(itertools.chain(map(brief, args), keywords), _MAX_LETTERS // 3 + 1))

"""One result that holds several pieces, of which a reader decodes only its own."""

from __future__ import annotations

from pickle import PickleBuffer
from typing import Any, SupportsIndex

from whimbrel._codec import pickling


class Bundle:
    """Until it is pickled its pieces are objects, so those that will not pickle can stay resident."""

    __slots__ = ("_are_encoded", "_pieces")

    def __init__(self, pieces: list[Any], are_encoded: bool = False) -> None:
        self._pieces = pieces
        self._are_encoded = are_encoded

    def take(self, position: int) -> Any:
        if not self._are_encoded:
            return self._pieces[position]
        data, *buffers = self._pieces[position]
        return pickling.load(data, buffers)

    def cut(self, position: int) -> Bundle:
        """A bundle of that piece alone, which is not decoded on the way."""
        return Bundle([self._pieces[position]], self._are_encoded)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # As buffers, pieces lie outside the pickle, and their pages are not touched until they are taken.
        wrap = PickleBuffer if int(protocol) >= 5 else bytearray
        encoded = self._pieces if self._are_encoded else map(_encode, self._pieces)
        return Bundle, ([[wrap(part) for part in piece] for piece in encoded], True)


def _encode(piece: object) -> list[Any]:
    chunks, buffers = pickling.dump(piece)
    return [b"".join(chunks), *buffers]

"""A hash of a bag's keys that is equal for equal keys, in every process.

Python's own differs between processes for text and for all that is made of it. Dask's token differs
for equal keys, such as 1 and 1.0.
"""

from __future__ import annotations

import datetime
import enum
import numbers
import uuid
import zlib
from types import FunctionType
from typing import Any


def stable_hash(key: Any) -> int:
    """Keys of other kinds all get 0, which is slow and never wrong."""
    cls = type(key)
    if isinstance(key, numbers.Number | uuid.UUID) or cls.__name__ == "bool":  # NumPy has its own.
        # Python hashes NaN by its address.
        return hash(key) if key == key else 0
    if isinstance(cls.__eq__, FunctionType):
        # A subclass may find more keys equal than its base does.
        return 0
    if isinstance(key, str):
        return zlib.crc32(key.encode(errors="surrogatepass"))
    if isinstance(key, bytes):
        return zlib.crc32(key)
    if isinstance(key, tuple):
        return hash(tuple(map(stable_hash, key)))
    if isinstance(key, frozenset):
        return sum(map(stable_hash, key))
    if isinstance(key, datetime.datetime):
        return _hash_moment(key) if key == key else 0
    if isinstance(key, datetime.date):
        return key.toordinal()
    if isinstance(key, datetime.timedelta):
        return _count_seconds(key)
    return stable_hash(key.name) if isinstance(key, enum.Enum) else 0


def _hash_moment(moment: datetime.datetime) -> int:
    # Moments in different zones may be equal, and so are those that differ only in `fold`.
    offset = moment.replace(fold=0).utcoffset() or datetime.timedelta()
    since = datetime.timedelta(moment.toordinal(), moment.second, minutes=moment.minute, hours=moment.hour)
    return _count_seconds(since - offset)


def _count_seconds(span: datetime.timedelta) -> int:
    return 86400 * span.days + span.seconds

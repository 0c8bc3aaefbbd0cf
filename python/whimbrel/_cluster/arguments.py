"""Turns Dask's spellings of addresses and sizes into the extension's."""

from __future__ import annotations

import math
from collections.abc import Mapping

from whimbrel import _core
from whimbrel._options import whole_number

LOOPBACK = "127.0.0.1"
WARNING = 30  # As in `logging`, which is slow to import.


def refuse(owner: str, given: Mapping[str, object]) -> None:
    """Raises by name, unless each of these arguments is left at ``None``."""
    names = [name for name, value in given.items() if value is not None]
    if names:
        raise NotImplementedError(f"{owner} does not support the argument {', '.join(map(repr, names))}")


def listen_address(protocol: str | None, host: str | None, port: int | str | None) -> str:
    """One address from Dask's three arguments, of which ``host`` may hold the other two.

    A ``unix://`` or ``inproc://`` address may be left with no name, for the extension to choose one.
    """
    scheme, _, place = (host or "").rpartition("://")
    asked = (protocol or "").removesuffix("://")
    if scheme and asked and scheme != asked:
        raise ValueError(f"host={host!r} and protocol={protocol!r} name different protocols")
    scheme = scheme or asked or "tcp"
    if scheme in ("unix", "inproc"):
        if port:
            raise ValueError(f"{scheme}:// has no ports, but {port} was given")
        # A bare host name says where the cluster is, and these two are always here.
        return f"{scheme}://{place if '://' in (host or '') else ''}"
    if host is None:
        place = LOOPBACK
    elif place.count(":") > 1 and not place.startswith("["):
        place = f"[{place}]"
    if ":" not in place.rpartition("]")[2]:
        return f"{scheme}://{place}:{port or 0}"
    if port and not place.endswith(f":{port}"):
        raise ValueError(f"host={host!r} and port={port!r} name different ports")
    return f"{scheme}://{place}"


def chosen_host(host: str | None, interface: str | None) -> str | None:
    if interface is None:
        return host
    if host is not None:
        raise ValueError(f"give host={host!r} or interface={interface!r}, not both")
    return _core.interface_host(interface)


def show_logs(silence_logs: int | bool | None) -> None:
    if silence_logs is not None and silence_logs is not True and silence_logs < WARNING:
        _core.show_logs(verbose=0 < silence_logs < 20)


def dashboard_place(address: str | int) -> str:
    """``host:port``, on loopback unless the address names a host."""
    host, _, port = str(address).removeprefix("http://").rpartition(":")
    if not port.isdigit():
        raise ValueError(f"dashboard_address={address!r} has no port; it should look like ':8787'")
    return f"{host or LOOPBACK}:{port}"


def count(value: int | None, name: str) -> int | None:
    return None if value is None else whole_number(value, name, 0)


def shape(cpus: int, processes: bool, workers: int | None, threads: int | None) -> tuple[int, int]:
    """Dask's choice of how many workers there are, and how many threads each has."""
    if workers is None and not processes:
        workers = 1
    elif workers is None and threads:
        workers = max(1, cpus // threads)
    elif workers is None:
        # Up to four CPUs get a process each. More are split as squarely as they divide.
        workers = cpus if cpus <= 4 else next(n for n in range(1, cpus + 1) if n * n >= cpus and not cpus % n)
    return workers, threads or math.ceil(cpus / max(workers, 1))

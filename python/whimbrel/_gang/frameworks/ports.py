"""Where a framework's own ports go: on the interface that the rank's worker listens on."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Iterator

from whimbrel._core import RankSpec

_START_PATIENCE_S = 60

# Servers end with the rank's process. Freeing one would wait for clients that may never leave.
servers: list[object] = []


def own_ip(spec: RankSpec) -> str:
    """Of a name with both kinds of address, the IPv4 one, as for the worker itself."""
    found = socket.getaddrinfo(spec.hosts[spec.rank], None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def reserve(ip: str) -> socket.socket:
    """Holds a free port, so that only a server that asks for that very port can take it."""
    holder = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((ip, 0))
    return holder


def wait_until_listening(ip: str, port: int) -> None:
    deadline = time.monotonic() + _START_PATIENCE_S
    while True:
        try:
            return socket.create_connection((ip, port)).close()
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.01)


@contextlib.contextmanager
def confined_to_loopback() -> Iterator[None]:
    """For code that insists on listening everywhere: closes the ports that it opens to other hosts."""
    before = {inode for inode, _ in _listening_everywhere()}
    yield
    for inode, listener in _listening_everywhere():
        if inode not in before:
            # Before Linux 5.7 only root may.
            with contextlib.suppress(PermissionError):
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def _listening_everywhere() -> Iterator[tuple[int, socket.socket]]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            # With this type, Python leaves the descriptor as it is whatever its default timeout.
            found = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
        except OSError:
            continue
        try:
            listens = found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if listens and found.family != socket.AF_UNIX and found.getsockname()[0] in ("0.0.0.0", "::"):
                yield os.fstat(descriptor).st_ino, found
        except OSError:
            pass  # Its owner has just closed it.
        finally:
            found.detach()

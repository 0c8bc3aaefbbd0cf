"""Where a framework's own ports go: on the interface that the rank's worker listens on."""

from __future__ import annotations

import socket

from whimbrel._core import RankSpec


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

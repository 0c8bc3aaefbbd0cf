"""The transports by scheme. One that you add serves ``listen`` and ``connect``, not clusters."""

from __future__ import annotations

from typing import Any

from whimbrel.comm._addresses import get_address_host, get_address_host_port
from whimbrel.comm._links import Connector, Handler, Listener

__all__ = ["Backend", "backends", "get_backend"]


class Backend:
    """One transport. ``loc`` is an address without its scheme."""

    def __init__(self, scheme: str) -> None:
        self.scheme = scheme

    def get_connector(self) -> Connector:
        """An object whose ``connect(loc, deserialize, **connection_args)`` gives a comm."""
        return Connector(self.scheme)

    def get_listener(
        self, loc: str, handle_comm: Handler, deserialize: bool, **connection_args: Any
    ) -> Listener:
        return Listener(f"{self.scheme}://{loc}", handle_comm, deserialize, **connection_args)

    def get_address_host(self, loc: str) -> str:
        return get_address_host(f"{self.scheme}://{loc}")

    def get_address_host_port(self, loc: str) -> tuple[str, int]:
        return get_address_host_port(f"{self.scheme}://{loc}")

    def __repr__(self) -> str:
        return f"<Backend {self.scheme}://>"


backends = {scheme: Backend(scheme) for scheme in ("tcp", "tls", "unix", "inproc", "ucx")}


def get_backend(scheme: str) -> Backend:
    if scheme not in backends:
        raise ValueError(f"unknown address scheme {scheme!r}; the known ones are {', '.join(backends)}")
    return backends[scheme]

"""Which client is meant when none is named, and the closing of all of them at exit."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from whimbrel._client import Client
    from whimbrel._options import Duration

# At exit, a scheduler that does not answer is waited for this long, unless tasks must still reach it.
_EXIT_PATIENCE_S = 1.0

# The client of the innermost `as_current` block.
current: ContextVar[Client | None] = ContextVar("whimbrel_client", default=None)
# Every open client of this process, oldest first. Being here keeps a bare `Client()` alive.
open_clients: list[Client] = []
_connecting = threading.RLock()


def find_client() -> Client | None:
    if (client := current.get()) is not None and client in open_clients:
        return client
    return next((client for client in open_clients[::-1] if client._set_as_default), None)


def default_client(c: Client | None = None) -> Client:
    """Returns ``c``, or else the newest open client that was made with ``set_as_default``."""
    if client := c or find_client():
        return client
    raise ValueError("No clients found\nhint: start one with whimbrel.Client(), or whimbrel.Client(address)")


def get_client(
    address: str | None = None, timeout: Duration | None = None, resolve_address: bool = True
) -> Client:
    """Returns the current client. Inside a task, it is a client of the task's own cluster.

    With ``address``, it is an open client of that scheduler, or else a new one. ``resolve_address``
    lets a host name match the client that was opened by that host's number.
    """
    from whimbrel._client import Client

    if (worker := _running_worker()) is not None and address in (None, worker.scheduler.address):
        return cast("Client", worker._executor.client(timeout))
    if address is None:
        return default_client()
    wanted = _spellings(address, resolve_address)
    with _connecting:
        for client in [find_client(), *open_clients[::-1]]:
            if (
                client
                and client.status == "running"
                and not client._asynchronous
                and client._address in wanted
            ):
                return client
        return Client(address, timeout=timeout, set_as_default=find_client() is None)


def _running_worker() -> Any:
    # No task can be running in a process that has not imported this module.
    if module := sys.modules.get("whimbrel._executor.worker"):
        with contextlib.suppress(ValueError):
            return module.get_worker()
    return None


def _spellings(address: str, resolve: bool) -> set[str]:
    scheme, _, place = address.rpartition("://")
    spellings = {f"{scheme or 'tcp'}://{place}"}
    host, _, port = place.rpartition(":")
    if resolve and host.strip("0123456789.") and not host.startswith("[") and scheme in ("", "tcp", "tls"):
        import socket

        with contextlib.suppress(OSError):
            spellings.add(f"{scheme or 'tcp'}://{socket.gethostbyname(host)}:{port}")
    return spellings


@atexit.register
def _close_all() -> None:
    # Saying goodbye frees their results at once, and not after the scheduler's grace period.
    for client, closing in [(client, client._connection.close()) for client in open_clients]:
        with contextlib.suppress(TimeoutError):
            closing.wait(client._timeout if client._leaves_tasks else _EXIT_PATIENCE_S)


def _forget_parents_clients() -> None:
    global _connecting
    _connecting = threading.RLock()
    open_clients.clear()


os.register_at_fork(after_in_child=_forget_parents_clients)

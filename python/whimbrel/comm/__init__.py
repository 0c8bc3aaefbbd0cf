"""Messages between two programs, on any of Whimbrel's transports, with the names of ``distributed.comm``.

Both ends prove the cluster's secret, or show certificates, as on any other link.

>>> import asyncio
>>> async def echo(comm):
...     await comm.write(await comm.read())
>>> async def main():
...     async with listen("tls://127.0.0.1", echo) as listener:
...         comm = await connect(listener.contact_address)
...         await comm.write({"op": "ping"})
...         return await comm.read()
>>> asyncio.run(main())
{'op': 'ping'}
"""

from __future__ import annotations

from typing import Any

from whimbrel._options import Duration
from whimbrel.comm._addresses import (
    get_address_host,
    get_address_host_port,
    normalize_address,
    parse_address,
    parse_host_port,
    unparse_address,
    unparse_host_port,
)
from whimbrel.comm._links import Comm, CommClosedError, Handler, Listener, to_serialize
from whimbrel.comm.registry import Backend, backends, get_backend

__all__ = [
    "Backend",
    "Comm",
    "CommClosedError",
    "Listener",
    "backends",
    "connect",
    "get_address_host",
    "get_address_host_port",
    "get_backend",
    "listen",
    "normalize_address",
    "parse_address",
    "parse_host_port",
    "to_serialize",
    "unparse_address",
    "unparse_host_port",
]


def listen(addr: str, handle_comm: Handler, deserialize: bool = True, **kwargs: Any) -> Listener:
    """A listener that calls ``handle_comm``, a function or a coroutine function, with each new ``Comm``.

    It starts when it is awaited or entered. With no port it takes a free one, and ``unix://`` and
    ``inproc://`` choose a name. The other keywords are those of ``Security.get_listen_args``.
    """
    scheme, loc = _parse(addr, kwargs)
    return get_backend(scheme).get_listener(loc, handle_comm, deserialize, **kwargs)


async def connect(
    addr: str,
    timeout: Duration | None = None,
    deserialize: bool = True,
    handshake_overrides: None = None,
    **connection_args: Any,
) -> Comm:
    """Dials until something answers, or raises ``OSError`` after ``timeout``, by default 30 s.

    The other keywords are those of ``Security.get_connection_args``.
    """
    if handshake_overrides:
        raise NotImplementedError("connect does not support handshake_overrides")
    scheme, loc = _parse(addr, connection_args)
    if timeout is not None:
        connection_args["timeout"] = timeout
    return await get_backend(scheme).get_connector().connect(loc, deserialize=deserialize, **connection_args)


def _parse(addr: str, arguments: dict[str, Any]) -> tuple[str, str]:
    is_secure = arguments.get("ssl_context") or arguments.get("require_encryption")
    return ("tls", addr) if is_secure and "://" not in addr else parse_address(addr)

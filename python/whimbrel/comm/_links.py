"""Comms and listeners on the extension's transports."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Generator
from typing import Any, Self

from whimbrel import _core
from whimbrel._cluster.arguments import listen_address, refuse
from whimbrel._compat.settings import CONNECT_TIMEOUT, Settings
from whimbrel._options import Duration, seconds
from whimbrel.comm._addresses import get_address_host_port

_DEFAULT_TIMEOUT_S = 30.0

Handler = Callable[["Comm"], object]

# The event loop keeps only weak references to its tasks.
_tasks: set[asyncio.Task[None]] = set()


class CommClosedError(ConnectionError):
    """The comm was closed, at either end, or it broke."""


class to_serialize:
    """Marks a part of a message, which arrives bare. Dask needs that for arrays, and Whimbrel does not."""

    def __init__(self, data: object) -> None:
        self.data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return _bare, (self.data,)


def _bare(data: object) -> object:
    return data


class Comm:
    """One end of a connection. Messages are any values that pickle, and arrive whole and in order.

    Cancelling a ``read`` or a ``write`` closes it, and so does dropping it.
    """

    def __init__(self, handle: _core.CommHandle) -> None:
        self._handle = handle
        # Tasks take their turns here, since the extension's threads may start them in any order.
        self._reading, self._writing = asyncio.Lock(), asyncio.Lock()

    async def read(self, deserializers: None = None) -> Any:
        refuse("Comm.read", {"deserializers": deserializers})
        async with self._reading:
            return await self._whole(self._handle.read())

    async def write(self, msg: object, serializers: None = None, on_error: str | None = None) -> int:
        """Returns the message's size in bytes. Leave its arrays as they are until then."""
        refuse(
            "Comm.write", {"serializers": serializers, "on_error": None if on_error == "raise" else on_error}
        )
        writing = self._handle.write(msg)
        async with self._writing:
            size_bytes: int = await self._whole(writing)
        return size_bytes

    async def _whole(self, operation: _core.Operation[Any]) -> Any:
        try:
            return await operation
        except asyncio.CancelledError:
            self.abort()
            raise

    async def close(self) -> None:
        """Closes it once the writes that have begun are done."""
        async with self._writing:
            await self._handle.close()

    def abort(self) -> None:
        """Closes it at once."""
        self._handle.abort()

    def closed(self) -> bool:
        """Whether it was closed here, or a read or write has found it closed."""
        return self._handle.closed()

    @property
    def peer_address(self) -> str:
        return self._handle.peer_address

    @property
    def local_address(self) -> str:
        return self._handle.local_address

    @property
    def extra_info(self) -> dict[str, Any]:
        """On TLS, ``cipher`` as in ``ssl`` and ``peercert`` in DER form. On UCX, ``ucx_version``."""
        if version := self._handle.ucx_version:
            return {"ucx_version": version}
        if cipher := self._handle.cipher:
            described = cipher.replace("TLS13", "TLS"), "TLSv1.3", 128 if "_128_" in cipher else 256
            return {"cipher": described, "peercert": self._handle.peer_certificate}
        return {}

    def __repr__(self) -> str:
        return f"<{'closed ' * self.closed()}Comm local={self.local_address} remote={self.peer_address}>"


def _credentials(
    owner: str,
    deserialize: bool,
    ssl_context: object = None,
    require_encryption: bool = False,
    extra_conn_args: object = None,
    **unsupported: object,
) -> _core.Credentials:
    refuse(owner, {"deserialize": None if deserialize else False, "extra_conn_args": extra_conn_args or None})
    refuse(owner, unsupported)
    if ssl_context is None:
        return _core.Credentials(None, bool(require_encryption))
    if not isinstance(ssl_context, _core.Credentials):
        raise TypeError(
            "the keys of an ssl.SSLContext cannot be read\n"
            "hint: pass **security.get_listen_args(role) or get_connection_args(role) of a whimbrel.Security"
        )
    return ssl_context.requiring_encryption() if require_encryption else ssl_context


class Connector:
    def __init__(self, scheme: str) -> None:
        self._scheme = scheme

    async def connect(
        self, address: str, deserialize: bool = True, timeout: Duration | None = None, **connection_args: Any
    ) -> Comm:
        credentials = _credentials("connect", deserialize, **connection_args)
        timeout_s = seconds(Settings().get(CONNECT_TIMEOUT, timeout)) or _DEFAULT_TIMEOUT_S
        return Comm(await _core.CommHandle.connect(f"{self._scheme}://{address}", credentials, timeout_s))


class Listener:
    """What ``listen`` returns. Stopping it leaves its comms open."""

    def __init__(self, address: str, handler: Handler, deserialize: bool = True, **listen_args: Any) -> None:
        self._address, self._handler = listen_address(None, address, None), handler
        self._credentials = _credentials("listen", deserialize, **listen_args)
        self._started: _core.ListenerHandle | None = None

    @property
    def _handle(self) -> _core.ListenerHandle:
        if self._started is None:
            raise RuntimeError("this listener has not started: await it, or use 'async with'")
        return self._started

    async def start(self) -> None:
        if self._started is None:
            self._started = await _core.ListenerHandle.start(self._address, self._credentials)
            _spawn(self._accept())

    def stop(self) -> None:
        """Returns once the address is free."""
        if self._started is not None:
            self._started.stop()

    async def _accept(self) -> None:
        try:
            while (handle := await self._handle.accept()) is not None:
                _spawn(self._serve(Comm(handle)))
                del handle  # Or the comm would stay open until the next one came.
        finally:
            self.stop()

    async def _serve(self, comm: Comm) -> None:
        try:
            if inspect.isawaitable(outcome := self._handler(comm)):
                await outcome
        except CommClosedError:
            comm.abort()
        except BaseException:
            comm.abort()
            raise

    @property
    def listen_address(self) -> str:
        """As bound: with the port that was taken."""
        return self._handle.listen_address

    @property
    def contact_address(self) -> str:
        """Where others can dial it, even if it listens on every interface."""
        return self._handle.contact_address

    def get_host_port(self) -> tuple[str, int]:
        return get_address_host_port(self.listen_address)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()


def _spawn(coroutine: Any) -> None:
    task = asyncio.get_running_loop().create_task(coroutine)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)

"""``rpc``: the few of a Dask scheduler's handlers that libraries call, over a client's link."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Self

from whimbrel import _core
from whimbrel._client import Client
from whimbrel._cluster.arguments import refuse
from whimbrel._future import Key
from whimbrel._options import Duration, Workers, require_pickle
from whimbrel._steps import run_async


class rpc:
    """The scheduler at the address ``arg``, as ``client.scheduler`` gives it. Every method is awaited.

    It connects on first use, within ``timeout``. ``connection_args`` are those of a ``Security``.

    >>> async def count():
    ...     async with rpc(client.scheduler.address) as scheduler:
    ...         return (await scheduler.identity())["n_workers"] > 0
    >>> client.sync(count)
    True
    """

    def __init__(
        self,
        arg: str | tuple[str, int] | None = None,
        comm: None = None,
        deserialize: bool = True,
        timeout: Duration | None = None,
        connection_args: Mapping[str, Any] | None = None,
        serializers: Iterable[str] | None = None,
        deserializers: Iterable[str] | None = None,
    ) -> None:
        from whimbrel.comm import _links, unparse_host_port

        refuse("rpc", {"comm": comm})
        require_pickle("rpc", serializers=serializers, deserializers=deserializers)
        if arg is None:
            raise TypeError("rpc needs the address of a scheduler")
        self.address = arg if isinstance(arg, str) else unparse_host_port(*arg)
        shown = _links._credentials("rpc", deserialize, **(connection_args or {}))
        self._client: Client = _Caller(self.address, timeout, shown if connection_args else None)

    @classmethod
    def _of(cls, client: Client) -> Self:
        view = cls.__new__(cls)
        view.address, view._client = str(client._address), client
        return view

    async def identity(self, n_workers: int = -1) -> dict[str, Any]:
        """As ``Client.scheduler_info``."""
        return await run_async((await self._client)._reported_identity(n_workers))

    async def who_has(self, keys: Iterable[Key] | None = None) -> dict[Key, tuple[str, ...]]:
        """As ``Client.who_has``, for keys."""
        return await run_async((await self._client)._who_has(None if keys is None else list(keys)))

    async def retire_workers(self, workers: Workers = None, **kwargs: Any) -> Any:
        """As ``Client.retire_workers``."""
        return await (await self._client).retire_workers(workers, asynchronous=True, **kwargs)

    async def terminate(self) -> None:
        """Ends the scheduler and its workers."""
        await (await self._client)._connection.shutdown()

    async def close_rpc(self) -> None:
        """Closes the link, unless it is that of a client."""
        if isinstance(self._client, _Caller):
            await self._client._close_async(self._client._timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_rpc()

    def __repr__(self) -> str:
        return f"<scheduler at {self.address!r}>"


class _Caller(Client):
    _hears_everyone = False

    def __init__(self, address: str, timeout: Duration | None, shown: _core.Credentials | None) -> None:
        self._shown = shown
        security = {"require_encryption": True} if shown and shown.require_encryption else None
        super().__init__(address, timeout=timeout, set_as_default=False, security=security, asynchronous=True)

    def _credentials(self) -> _core.Credentials | None:
        return self._shown or super()._credentials()

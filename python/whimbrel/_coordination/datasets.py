"""``client.datasets``."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, MutableMapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from whimbrel._coordination.client import Coordinating


class Datasets(MutableMapping[Any, Any]):
    """The published datasets, by name. An asynchronous client awaits items and uses ``async for``."""

    __slots__ = ("_client",)

    def __init__(self, client: Coordinating) -> None:
        self._client = client

    def _blocking(self, instead: str) -> Coordinating:
        if self._client.asynchronous:
            raise TypeError(f"this would block, and the client is asynchronous\nhint: use `{instead}`")
        return self._client

    def __getitem__(self, key: Any) -> Any:
        return self._client.get_dataset(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._blocking("await client.publish_dataset(name=value)").publish_dataset(value, name=key)

    def __delitem__(self, key: Any) -> None:
        self._blocking("await client.unpublish_dataset(name)").unpublish_dataset(key)

    def __contains__(self, key: object) -> bool:
        return key in self._blocking("name in await client.list_datasets()").list_datasets()

    def __iter__(self) -> Iterator[Any]:
        yield from self._blocking("async for").list_datasets()

    async def __aiter__(self) -> AsyncIterator[Any]:
        for name in await self._client.list_datasets(asynchronous=True):
            yield name

    def __len__(self) -> int:
        return len(self._blocking("len(await client.list_datasets())").list_datasets())

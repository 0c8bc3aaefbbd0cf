"""``Client.gang``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Set
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from whimbrel import _core
from whimbrel._future import Future
from whimbrel._options import Workers, whole_number

T = TypeVar("T")


class Ganging:
    """What a client, and the objects that its ``options`` returns, can do with gangs."""

    _connection: _core.Connection
    if TYPE_CHECKING:
        _task_options: Callable[..., _core.Options]

    def gang(
        self,
        fn: Callable[..., T],
        *args: Any,
        size: int | None = None,
        resources: Mapping[str, float] | None = None,
        retries: int = 0,
        priority: int = 0,
        spread: bool = False,
        topology: str = "mesh",
        framework: str | None = None,
        per_rank: Iterable[Any] | None = None,
        workers: Workers = None,
    ) -> Future[list[T]]:
        """Runs ``fn(comm, *args)`` as ``size`` ranks, and returns the future of their results, by rank.

        The ranks start together, each in a fresh process, once there is room for all. When one fails
        the others are stopped, and the future raises that first cause, with a note of its rank.
        ``retries`` is how many more times to start them all.

        ``resources`` are each rank's: with ``{"GPU": 1}`` each has a device of its own.
        ``per_rank`` has one more argument for each rank, and gives ``size`` if that is left out. A
        future in it draws its rank to its data. ``spread`` uses as many workers and hosts as there
        are, and ``workers`` names those that may be used. With ``topology="star"`` ranks reach a hub
        and never each other. ``framework`` is set up in each rank before ``fn`` is called.

        >>> client.gang(lambda comm, step: comm.rank * step, 10, size=2).result()
        [0, 10]
        """
        from whimbrel._gang.communicator import check_framework

        if not callable(fn):
            raise TypeError(f"the first argument of gang must be callable, not {fn!r}")
        if spread not in (True, False):
            raise TypeError(f"spread={spread!r} must be True or False")
        check_framework(framework, topology)
        ranks = _arguments(args, size, per_rank)
        options = self._task_options(workers, resources, retries, priority, False, False)
        gang: Future[list[T]] = _core.submit_gang(
            self._connection, fn, ranks, options, bool(spread), topology, framework
        )
        return gang


def _arguments(args: tuple[Any, ...], size: int | None, per_rank: Any) -> list[tuple[Any, ...]]:
    if size is not None:
        size = whole_number(size, "size", 1, _core.MAX_GANG_SIZE)
    if per_rank is None:
        if size is None:
            raise TypeError("gang needs to know how many ranks to start\nhint: pass size=, or per_rank=")
        return [args] * size
    if not isinstance(per_rank, Iterable) or isinstance(per_rank, str | bytes | Mapping | Set):
        raise TypeError(
            f"per_rank= must list one argument for each rank, and cannot be a {type(per_rank).__name__}"
        )
    ranks = [(*args, own) for own in islice(per_rank, _core.MAX_GANG_SIZE + 1)]
    if size not in (None, len(ranks)):
        raise ValueError(f"per_rank= has {len(ranks)} items for a gang of size={size}")
    return ranks

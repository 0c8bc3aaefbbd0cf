"""``Adaptive``: a cluster whose size follows its work."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any

from whimbrel import _core
from whimbrel._cluster.arguments import refuse
from whimbrel._compat.settings import Settings
from whimbrel._options import Duration, seconds, whole_number

if TYPE_CHECKING:
    from whimbrel._cluster.base import Cluster

_DEFAULTS = {"interval": 1, "minimum": 0, "maximum": math.inf, "wait_count": 3, "target_duration": 5}
# Dask's subclasses replace these to choose a size by other rules.
_HOOKS = ("target", "safe_target", "recommendations", "workers_to_close", "scale_up", "scale_down", "adapt")


class Adaptive:
    """Keeps ``cluster`` between ``minimum`` and ``maximum`` workers. ``cluster.adapt()`` makes one.

    Every ``interval`` it grows the cluster until the work at hand would be done in ``target_duration``,
    and its results fill at most 60% of its memory. A worker that has been spare for ``wait_count``
    intervals hands over its results and is given back. The last one stays while it holds results.
    """

    def __init__(
        self,
        cluster: Cluster[Any],
        interval: Duration | None = None,
        minimum: int | None = None,
        maximum: float | None = None,
        wait_count: int | None = None,
        target_duration: Duration | None = None,
        worker_key: Any = None,
        **kwargs: Any,
    ) -> None:
        refuse("Adaptive", {"worker_key": worker_key, **kwargs})
        if hooks := [name for name in _HOOKS if hasattr(self, name)]:
            raise NotImplementedError(
                f"Adaptive.{hooks[0]} cannot be replaced\nhint: call cluster.scale instead"
            )
        settings = Settings()

        def setting(name: str, given: Any) -> Any:
            value = settings.get(f"distributed.adaptive.{name.replace('_', '-')}", given)
            return _DEFAULTS[name] if value is None else value

        self.cluster = cluster
        self.minimum = whole_number(setting("minimum", minimum), "minimum", 0)
        self.maximum: float = setting("maximum", maximum)
        most = sys.maxsize if self.maximum == math.inf else whole_number(self.maximum, "maximum", 0)
        if self.minimum > most:
            raise ValueError(f"minimum={self.minimum} is above maximum={most}")
        self.wait_count = whole_number(setting("wait_count", wait_count), "wait_count", 0)
        self.interval = seconds(setting("interval", interval), "interval") or 0.0
        self.target_duration = seconds(setting("target_duration", target_duration), "target_duration") or 0.0
        if not (self.interval and self.target_duration):
            raise ValueError("interval and target_duration must be above zero")

        each = cluster._group_shape().workers
        groups = min(math.ceil(most / each), cluster._most_groups)
        times = (self.interval, self.interval * self.wait_count, self.target_duration)
        cluster._resize(_core.Sizing.between(cluster._groups_for(self.minimum), groups, *times))
        cluster._adaptive = self

    def stop(self, reason: str | None = None) -> None:
        """Leaves the cluster at the size that it has. ``reason`` is kept as an attribute."""
        self.reason = reason
        if self.cluster._adaptive is self:
            self.cluster._hold_size()

    def __repr__(self) -> str:
        return f"<Adaptive: {self.minimum} to {self.maximum} workers>"

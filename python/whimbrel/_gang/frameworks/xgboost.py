"""XGBoost: rank 0 runs the tracker, and every rank joins it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xgboost import collective
from xgboost.tracker import RabitTracker

from whimbrel._core import RankSpec
from whimbrel._gang.communicator import Communicator
from whimbrel._gang.frameworks.ports import confined_to_loopback, own_ip, servers


def start(spec: RankSpec, comm: Communicator) -> Callable[[], None]:
    tracker = None
    if spec.rank == 0:
        tracker = RabitTracker(n_workers=spec.size, host_ip=own_ip(spec), sortby="task")
        servers.append(tracker)
        tracker.start()
    where: dict[str, Any] = comm.broadcast(tracker.worker_args() if tracker else {})
    # The tracker sorts these as text.
    context = collective.CommunicatorContext(**where, dmlc_task_id=f"{spec.rank:010}")
    # The one port that stays open takes orders to abort, and the gang stops its ranks without it.
    with confined_to_loopback():
        collective.init(**context.args)

    def leave() -> None:
        collective.finalize()
        if tracker:
            tracker.wait_for()

    return leave

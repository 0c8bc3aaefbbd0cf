"""How many stages an exchange takes, how neighbours are grouped, and what may cross between workers."""

from __future__ import annotations

import sys

from whimbrel import _current

# The most tasks that read one result. Each step down costs more copies of the data, and each step up
# more edges for the same data.
BRANCH = 16


def count_stages(ways: int, branch: int) -> int:
    """How many steps of ``branch`` ways each it takes to go ``ways`` ways."""
    stages, reach = 1, branch
    while reach < ways:
        stages, reach = stages + 1, reach * branch
    return stages


def group(members: int, groups: int) -> list[range]:
    """Runs of neighbours, as equal in number as can be."""
    return [range(at * members // groups, (at + 1) * members // groups) for at in range(groups)]


def workers_share_memory() -> bool:
    """Whether a task can read a slice of any result without fetching the rest. Only speed depends on it."""
    local = sys.modules.get("whimbrel._cluster.local")
    client = _current.find_client()
    if client is None or str(client._address).startswith(("tls://", "ucx://")):
        return False
    if local is not None and isinstance(client.cluster, local.LocalCluster):
        return True
    # Workers that only loopback reaches are all on the scheduler's host, as any later ones will be.
    hosts = {worker["host"] for worker in client.scheduler_info()["workers"].values()}
    return bool(hosts) and hosts <= {"127.0.0.1", "::1"}

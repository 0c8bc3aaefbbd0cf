"""JAX: rank 0 runs the coordinator, and every rank is one of its processes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import jax
from jax._src.lib import _jax

from whimbrel._core import RankSpec
from whimbrel._gang.communicator import Communicator
from whimbrel._gang.frameworks.ports import own_ip, reserve


def start(spec: RankSpec, comm: Communicator) -> Callable[[], None]:
    ip = own_ip(spec)
    # JAX has no setting for this, and would listen at whatever the host's name resolves to.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname=ip)
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(reserve(ip)).getsockname()[1] if spec.rank == 0 else 0
        coordinator = comm.broadcast(f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}")
        jax.distributed.initialize(
            coordinator_address=coordinator,
            coordinator_bind_address=coordinator,
            num_processes=spec.size,
            process_id=spec.rank,
            # Under Slurm it would choose devices by the worker's place in its job.
            cluster_detection_method="deactivate",
        )

    def leave() -> None:
        # JAX's own wait for the slowest rank gives up after five minutes.
        comm._wait_for_others_to_return()
        jax.distributed.shutdown()

    return leave

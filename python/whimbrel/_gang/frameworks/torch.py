"""PyTorch: rank 0 runs the store, and the ranks form the default process group."""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Callable

import torch
import torch.distributed

from whimbrel import _core
from whimbrel._gang.communicator import Communicator
from whimbrel._gang.frameworks.ports import own_ip, reserve, servers


def start(spec: _core.RankSpec, comm: Communicator) -> Callable[[], None]:
    ip = own_ip(spec)
    if interface := _core.interface_of(ipaddress.ip_address(ip)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")

    # Left to itself, the store would listen on every interface.
    port, descriptor = 0, None
    if spec.rank == 0:
        listener = reserve(ip)
        listener.listen(spec.size)
        port, descriptor = listener.getsockname()[1], listener.detach()
    ip, port = comm.broadcast((ip, port))
    store = torch.distributed.TCPStore(ip, port, spec.size, spec.rank == 0, master_listen_fd=descriptor)
    servers.append(store)

    os.environ.update(
        MASTER_ADDR=ip,
        MASTER_PORT=str(port),
        RANK=str(spec.rank),
        WORLD_SIZE=str(spec.size),
        # Programs take it for the number of their GPU, and a rank sees only its own.
        LOCAL_RANK="0" if spec.devices else str(spec.local_rank),
        LOCAL_WORLD_SIZE=str(spec.local_size),
    )
    has_nccl = bool(spec.devices) and torch.cuda.is_available() and torch.distributed.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if all(comm.allgather(has_nccl)) else "gloo"
    torch.distributed.init_process_group(backend, store=store, rank=spec.rank, world_size=spec.size)

    def leave() -> None:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        # The store must outlive them.
        comm._wait_for_others_to_return()

    return leave

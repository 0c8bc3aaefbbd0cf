"""Federated XGBoost: rank 0 runs the server, and the others reach it through the hub.

That server opens its port on every interface and cannot be told otherwise, so it is also made to ask for a
certificate that only this gang has.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

import xgboost
from xgboost import collective
from xgboost.federated import FederatedTracker

from whimbrel import _core
from whimbrel._gang.communicator import Communicator
from whimbrel._gang.frameworks.ports import confined_to_loopback, reserve, servers, wait_until_listening

_LOOPBACK = "127.0.0.1"

if not xgboost.build_info().get("USE_FEDERATED"):
    raise ImportError(
        f"framework='xgboost-federated' needs a build of XGBoost with federated learning, and this one "
        f"({xgboost.__version__}) has none\nhint: give every worker xgboost==3.2.0, not xgboost-cpu"
    )


def start(spec: _core.RankSpec, comm: Communicator) -> Callable[[], None]:
    port = 0
    pems = comm.broadcast(_core.make_certificate(_LOOPBACK) if spec.rank == 0 else ("", ""))
    with tempfile.TemporaryDirectory() as folder:
        certificate, key = f"{folder}/certificate.pem", f"{folder}/key.pem"
        for path, pem in zip((certificate, key), pems, strict=True):
            Path(path).write_text(pem)
        if spec.rank == 0:
            with reserve(_LOOPBACK) as holder, confined_to_loopback():
                port = holder.getsockname()[1]
                server = FederatedTracker(
                    n_workers=spec.size,
                    port=port,
                    secure=True,
                    server_key_path=key,
                    server_cert_path=certificate,
                    client_cert_path=certificate,
                )
                servers.append(server)
                server.start()
                wait_until_listening(_LOOPBACK, port)
        forwarder = _core.Forwarder(spec, port)
        comm.barrier()
        collective.init(
            dmlc_communicator="federated",
            federated_server_address=f"{_LOOPBACK}:{forwarder.port}",
            federated_world_size=spec.size,
            federated_rank=spec.rank,
            federated_server_cert_path=certificate,
            federated_client_key_path=key,
            federated_client_cert_path=certificate,
        )

    def leave() -> None:
        collective.finalize()
        # The server must outlive them.
        comm._wait_for_others_to_return()
        forwarder.close()

    return leave

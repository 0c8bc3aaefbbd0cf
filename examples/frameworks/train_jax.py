"""Fits a line with JAX on two processes, whose rows form one sharded array."""

import numpy as np

from whimbrel import Client, Communicator


def fit(comm: Communicator) -> str:
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    by_rows = NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows"))
    rows = np.random.default_rng(comm.rank).normal(size=(512, 2))
    x, y = (jax.make_array_from_process_local_data(by_rows, part) for part in (rows, rows @ [2.0, -3.0]))
    gradient = jax.jit(jax.grad(lambda weights, x, y: ((x @ weights - y) ** 2).mean()))
    weights = np.zeros(2)
    for _ in range(30):
        weights -= 0.25 * np.asarray(gradient(weights, x, y))
    return f"process {jax.process_index()} of {jax.process_count()} found {weights.round(3).tolist()}"


with Client(n_workers=1, threads_per_worker=2, dashboard_address=None) as client:
    print(*client.gang(fit, size=2, framework="jax").result(), sep="\n")

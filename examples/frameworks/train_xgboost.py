"""Trains one XGBoost model on three ranks, each with rows of its own.

Usage: train_xgboost.py [--federated]. That needs `xgboost==3.2.0`, and no rank then connects to another.
"""

import sys

import numpy as np

from whimbrel import Client, Communicator


def train(comm: Communicator) -> tuple[int, bytes, float]:
    import xgboost

    # Each rank sees a third of the range, and the model is asked about the last third.
    x = np.random.default_rng(comm.rank).uniform(comm.rank, comm.rank + 1, size=(1000, 1))
    model = xgboost.train({"nthread": 1}, xgboost.DMatrix(x, label=x[:, 0] ** 2), num_boost_round=20)
    guess = float(model.inplace_predict(np.array([[2.5]]))[0])
    return xgboost.collective.get_world_size(), bytes(model.save_raw()), guess


framework, topology = ("xgboost-federated", "star") if "--federated" in sys.argv else ("xgboost", "mesh")
with Client(n_workers=1, threads_per_worker=3, dashboard_address=None) as client:
    results = client.gang(train, size=3, framework=framework, topology=topology).result()
size, _, guess = results[0]
print(f"{size} ranks made {len({model for _, model, _ in results})} model, which squares 2.5 to {guess:.0f}")

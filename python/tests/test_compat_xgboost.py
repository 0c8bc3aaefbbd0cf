"""``xgboost.dask``, unchanged. Its tracker looks for an outside address, so it gets a network with none."""

import os
import shutil
import subprocess
import sys

import pytest
from conftest import kill_group, require

pytestmark = pytest.mark.both_ways

PROGRAM = """
import dask.array as da, dask.dataframe as dd, numpy as np, xgboost
from dask.distributed import Client
from xgboost import dask as dxgb

x = np.random.default_rng(0).random((2000, 4))
y = (x[:, 0] + x[:, 1] > 1).astype(int)
dx, dy = da.from_array(x, chunks=(250, 4)), da.from_array(y, chunks=250)

with Client(n_workers=2, threads_per_worker=1, dashboard_address=None) as client:
    dx, dy = client.persist([dx, dy])
    client.rebalance(dx)
    matrix = dxgb.DaskDMatrix(client, dx, dy)
    trained = dxgb.train(client, {"objective": "binary:logistic"}, matrix, 10, evals=[(matrix, "all")])
    booster = trained["booster"]
    # Every row weighs a quarter in the first tree, so its root shows that all workers' rows took part.
    assert abs(booster.trees_to_dataframe().Cover[0] - 500) < 1
    expected = booster.predict(xgboost.DMatrix(x))
    assert ((expected > 0.5) == y).mean() > 0.97
    for predict, data in [(dxgb.predict, matrix), (dxgb.predict, dx), (dxgb.inplace_predict, dx)]:
        np.testing.assert_allclose(predict(client, trained, data).compute(), expected, rtol=1e-6)

    frame = dd.from_dask_array(dx, columns=list("abcd"))
    model = dxgb.DaskXGBClassifier(n_estimators=10).fit(frame, dd.from_dask_array(dy))
    assert (model.predict(frame).compute() == y).mean() > 0.97
    print(type(client).__module__)
"""


def test_xgboost_trains_and_predicts(tmp_path):
    require(os.geteuid() == 0, "root, to make a network namespace")
    require(shutil.which("unshare") and shutil.which("ip"), "util-linux and iproute2")
    (tmp_path / "train.py").write_text(PROGRAM)
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    with subprocess.Popen(
        [*isolated, sys.executable, "-m", "whimbrel", "train.py"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate()
        finally:
            kill_group(process)
    assert process.returncode == 0, output
    assert "whimbrel._client" in output.splitlines()

"""Blocks in real layers of PyTorch Geometric and DGL, and the example. scripts/large/graph runs these."""

import re
import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT
from graph_cases import make_graph

from whimbrel import graph

# The frameworks warn of their own dependencies as they are imported.
pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.fixture
def batch(client, tmp_path):
    made, ids = make_graph(sparse=True)
    graph.partition(made, tmp_path, parts=3)
    with graph.serve(client, tmp_path) as served:
        [batch] = graph.Loader(served, [*ids[-10:], ids[11], ids[11]], [3, 4])
    return batch


def neighbour_means(batch):
    """What two layers give that take the mean of the neighbours, and nothing else."""
    x = batch.node_data["x"]
    for block in batch.blocks:
        neighbours = (x[block.src[block.dst == node]] for node in range(len(block.dst_nodes)))
        x = np.stack([rows.sum(axis=0) / max(len(rows), 1) for rows in neighbours])
    return x


def test_tensors_share_the_batchs_memory(batch):
    def arrays(batch):
        yield from [batch.seeds, *batch.node_data.values()]
        for b in batch.blocks:
            yield from [b.src_nodes, b.dst_nodes, b.src, b.dst, b.edge_index, b.edge_ids, b.edge_data["half"]]

    for array, tensor in zip(arrays(batch), arrays(batch.to_torch()), strict=True):
        assert (tensor.data_ptr(), tuple(tensor.shape)) == (array.ctypes.data, array.shape)
        assert tensor.is_contiguous()


def test_pytorch_geometrics_layers_take_the_blocks(batch):
    import torch
    from torch_geometric.nn import SAGEConv

    layer = SAGEConv(3, 3, root_weight=False, bias=False).requires_grad_(False)
    torch.nn.init.eye_(layer.lin_l.weight)
    tensors = batch.to_torch()
    x = tensors.node_data["x"]
    for block in tensors.blocks:
        x = layer((x, x[: block.size[1]]), block.edge_index, size=block.size)
    assert np.allclose(x, neighbour_means(batch))


def test_dgls_layers_take_the_blocks(batch):
    import dgl
    import torch

    layer = dgl.nn.SAGEConv(3, 3, "mean", bias=False).requires_grad_(False)
    torch.nn.init.eye_(layer.fc_neigh.weight)
    torch.nn.init.zeros_(layer.fc_self.weight)
    x = batch.to_torch().node_data["x"]
    for block in batch.blocks:
        converted = block.to_dgl()
        assert [ends.data_ptr() for ends in converted.edges()] == [
            block.src.ctypes.data,
            block.dst.ctypes.data,
        ]
        assert np.array_equal(converted.srcdata[dgl.NID], block.src_nodes)
        assert np.array_equal(converted.edata["half"], converted.edata[dgl.EID] / 2)
        x = layer(converted, x)
    assert np.allclose(x, neighbour_means(batch))


def test_the_example_finds_the_communities():
    done = subprocess.run(
        [sys.executable, ROOT / "examples/graphsage.py"], stdout=subprocess.PIPE, text=True, check=True
    )
    assert float(re.search(r"accuracy ([\d.]+)%", done.stdout)[1]) > 80

"""What a loader yields, and its forms for PyTorch, PyTorch Geometric and DGL. None copies an array."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False, repr=False)
class Block:
    """One layer's sampled in-edges.

    ``src_nodes`` and ``dst_nodes`` are ids, and the first begin with the second.
    ``edge_index`` has two rows, ``src`` and ``dst``: each edge's ends, as positions in those two.
    ``edge_ids`` has each edge's index in the graph that was partitioned, and ``edge_data`` its rows.
    """

    src_nodes: Any
    dst_nodes: Any
    edge_index: Any
    edge_ids: Any
    edge_data: dict[str, Any]

    @property
    def src(self) -> Any:
        return self.edge_index[0]

    @property
    def dst(self) -> Any:
        return self.edge_index[1]

    @property
    def size(self) -> tuple[int, int]:
        """The numbers of source and destination nodes."""
        return len(self.src_nodes), len(self.dst_nodes)

    def to_torch(self) -> Block:
        """The same with tensors for arrays. PyTorch Geometric takes its ``edge_index`` and ``size``."""
        arrays = self.src_nodes, self.dst_nodes, self.edge_index, self.edge_ids
        src_nodes, dst_nodes, edge_index, edge_ids = map(_tensor, arrays)
        return Block(src_nodes, dst_nodes, edge_index, edge_ids, _tensors(self.edge_data))

    def to_dgl(self) -> Any:
        """A block for DGL's layers, with the ids as ``dgl.NID`` and ``dgl.EID``, and the edge data."""
        import dgl

        tensors = self.to_torch()
        sources, destinations = self.size
        block = dgl.create_block(
            (tensors.src, tensors.dst), num_src_nodes=sources, num_dst_nodes=destinations
        )
        block.srcdata[dgl.NID], block.dstdata[dgl.NID] = tensors.src_nodes, tensors.dst_nodes
        block.edata.update({dgl.EID: tensors.edge_ids, **tensors.edge_data})
        return block

    def __repr__(self) -> str:
        return f"<Block: {len(self.src)} edges from {self.size[0]} nodes to {self.size[1]}>"


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """``blocks`` lists the input layer first, and the last block's ``dst_nodes`` are the ``seeds``.

    The rows of ``node_data`` follow ``blocks[0].src_nodes``, so those of the seeds come first.
    """

    seeds: Any
    blocks: list[Block]
    node_data: dict[str, Any]

    def to_torch(self) -> Batch:
        """The same batch with tensors for arrays."""
        return Batch(
            _tensor(self.seeds), [block.to_torch() for block in self.blocks], _tensors(self.node_data)
        )

    def __repr__(self) -> str:
        return f"<Batch: {len(self.seeds)} seeds, blocks {self.blocks}, node data {list(self.node_data)}>"


def _tensor(array: Any) -> Any:
    import torch

    return torch.as_tensor(array)


def _tensors(data: dict[str, Any]) -> dict[str, Any]:
    return {name: _tensor(array) for name, array in data.items()}

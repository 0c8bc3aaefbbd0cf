"""Graphs too big for one worker: partition them, serve the parts on a cluster, and sample batches.

>>> import tempfile
>>> from whimbrel import graph
>>> ring = graph.Graph([10, 20, 30, 40], [20, 30, 40, 10], node_data={"x": [0.1, 0.2, 0.3, 0.4]})
>>> with tempfile.TemporaryDirectory() as folder:
...     book = graph.partition(ring, folder, parts=2)
...     with graph.serve(client, folder) as served:
...         [batch] = graph.Loader(served, [30], fanouts=[-1])
>>> batch.blocks[0].src_nodes.tolist(), batch.node_data["x"].tolist()
([30, 20], [0.3, 0.2])
"""

try:
    import numpy  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("whimbrel.graph needs NumPy\nhint: pip install numpy", name="numpy") from error

from whimbrel.graph._batch import Batch, Block
from whimbrel.graph._book import Book
from whimbrel.graph._folder import Graph, Part, load, partition
from whimbrel.graph._loader import Loader
from whimbrel.graph._served import Served, serve

__all__ = ["Batch", "Block", "Book", "Graph", "Loader", "Part", "Served", "load", "partition", "serve"]

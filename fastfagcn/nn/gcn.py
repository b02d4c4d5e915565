"""The graph convolutional network."""

from torch import Tensor

from fastfagcn.graph.graph import Graph
from fastfagcn.nn.stack import LayerStack
from fastfagcn.ops.sparse_products import spmm


class GCN(LayerStack):
    """Graph Convolutional Network (Kipf and Welling, ICLR 2017).

    A layer is Â dropout(h) W + b, with Â the normalised adjacency with self loops, and relu lies between.

    >>> import torch
    >>> GCN(8, 16, 3)(torch.randn(4, 8), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([4, 3])
    """

    def aggregate(self, layer: int, h: Tensor, graph: Graph) -> Tensor:
        return spmm(h, graph)

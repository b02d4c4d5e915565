"""Telling which form a graph argument has."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor

from fastfagcn.graph.graph import Graph
from fastfagcn.nn.pyg.edges import Conventions, Edges, GraphEdges, IndexEdges
from fastfagcn.nn.pyg.matrices import MatrixEdges


def read_edges(argument: Any, edge_weight: Tensor | None, conventions: Conventions) -> Edges:
    """Check a layer's `edge_index` and `edge_weight`, in any form."""
    if isinstance(argument, Tensor) and argument.layout is torch.strided:
        return IndexEdges(argument, edge_weight, conventions)
    if not isinstance(argument, (Graph, Tensor, SparseTensor)):
        raise TypeError(
            f"edge_index must be a tensor, a SparseTensor or a Graph, got {type(argument).__name__}"
        )
    if conventions.reverse:
        raise ValueError(
            "flow='target_to_source' needs edge_index as (2, E): reverse a sparse matrix or Graph yourself"
        )
    if isinstance(argument, Graph):
        return GraphEdges(argument, edge_weight, conventions)
    return MatrixEdges(argument, edge_weight, conventions)

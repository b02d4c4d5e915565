"""Telling which form a graph argument has."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.typing import SparseTensor

from fastfagcn.graph.graph import Graph
from fastfagcn.nn.pyg.conventions import Conventions
from fastfagcn.nn.pyg.edges import Edges, GraphEdges, IndexEdges
from fastfagcn.nn.pyg.matrices import MatrixEdges


def is_matrix(argument: Any) -> bool:
    return isinstance(argument, SparseTensor) or (
        isinstance(argument, Tensor) and argument.layout is not torch.strided
    )


def declared_targets(argument: Any, reverse: bool) -> int | None:
    """The number of targets, if the argument has a size of its own that is not square."""
    if isinstance(argument, Graph):
        is_square = not argument.is_bipartite and argument.num_nodes == argument.num_targets
        return None if is_square else argument.num_targets
    if isinstance(argument, EdgeIndex):
        sources, targets = argument.num_rows, argument.num_cols
        sources, targets = (targets, sources) if reverse else (sources, targets)
    elif is_matrix(argument) and argument.dim() >= 2:
        sources, targets = argument.size(1), argument.size(0)
    else:
        return None
    return None if sources == targets else targets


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

"""The graph that a model is called with: a bare `edge_index`, or one that it has prepared."""

from collections.abc import Callable, Hashable

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fastfagcn._compat import in_transform
from fastfagcn.graph.cache import graph_cache
from fastfagcn.graph.graph import Graph, plain_edge_index
from fastfagcn.nn.steps import check_constant_weights


def prepared_once(build: Callable[..., Graph], edge_index: Tensor, *options: Hashable) -> Graph:
    """`build(edge_index, *options)`, from the cache if these edges have been seen."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(prepared_once)(build, edge_index, *options)
    if torch.jit.is_tracing():
        raise TypeError("torch.jit.trace cannot follow edge_index: prepare the Graph beforehand")
    if in_transform():  # the cache cannot copy tensors inside a transform
        return build(edge_index, *options)
    return graph_cache.find((plain_edge_index(edge_index),), build, *options).graph


def undirected_with_weights(edge_index: Tensor, num_nodes: int, edge_weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each pair of distinct nodes in both directions and once, with float32 weights whose mean is 1.

    Repeats of an edge add up, and a pair takes the larger of its two directions' weights. It thus makes no
    difference whether an undirected edge is listed in one direction or in both, nor in which unit the weights
    are. A pair of weight 0 is left out.
    """
    matrix = _summed_weights(edge_index, num_nodes, edge_weight)
    return _listed(matrix.maximum(matrix.T), edge_index.device)


def distinct_with_weights(
    edge_index: Tensor, num_nodes: int, edge_weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Like `undirected_with_weights`, but edges keep their direction. Without weights each counts once."""
    if edge_weight is not None:
        return _listed(_summed_weights(edge_index, num_nodes, edge_weight), edge_index.device)
    ones = torch.ones(edge_index.shape[-1], device=edge_index.device)
    return _listed(_summed_weights(edge_index, num_nodes, ones).sign(), edge_index.device)


def _summed_weights(edge_index: Tensor, num_nodes: int, edge_weight: Tensor) -> sparse.csr_array:
    """Row i holds the total weight of each other node's edges into i."""
    edge_index = plain_edge_index(edge_index)
    check_constant_weights(edge_weight, edge_index, normalize=True)
    ends, weights = edge_index.numpy(force=True), edge_weight.double().numpy(force=True)
    if ends.size and not 0 <= ends.min() <= ends.max() < num_nodes:
        raise IndexError(f"edge_index must hold nodes from 0 to {num_nodes - 1}")
    if not np.isfinite(weights).all():
        raise ValueError("edge_weight must be finite")
    sources, targets = ends
    return sparse.csr_array((weights * (sources != targets), (targets, sources)), (num_nodes, num_nodes))


def _listed(matrix: sparse.csr_array, device: torch.device) -> tuple[Tensor, Tensor]:
    """The entries that are not 0 as edges, with weights whose mean is 1."""
    matrix.eliminate_zeros()
    pairs = matrix.tocoo()
    weights = (pairs.data / (pairs.data.mean() if pairs.nnz else 1)).astype(np.float32)
    return torch.from_numpy(np.stack([pairs.col, pairs.row])).to(device), torch.from_numpy(weights).to(device)


def check_prepared(graph: Graph, num_nodes: int, model: str, has_conventions: bool) -> None:
    if not has_conventions:
        raise ValueError(
            f"graph was made with other conventions than {model}'s: use model.prepare(edge_index, num_nodes)"
        )
    if graph.num_nodes != num_nodes:
        raise ValueError(f"x has {num_nodes} rows, but graph has {graph.num_nodes} nodes")

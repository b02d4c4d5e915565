"""The graph that a model is called with: a bare `edge_index`, or one that it has prepared."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from fastfagcn._compat import in_transform
from fastfagcn.graph.cache import graph_cache
from fastfagcn.graph.graph import Graph, plain_edge_index


def prepared_once(build: Callable[..., Graph], edge_index: Tensor, *options: Hashable) -> Graph:
    """`build(edge_index, *options)`, from the cache if these edges have been seen."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(prepared_once)(build, edge_index, *options)
    if torch.jit.is_tracing():
        raise TypeError("torch.jit.trace cannot follow edge_index: prepare the Graph beforehand")
    if in_transform():  # the cache cannot copy tensors inside a transform
        return build(edge_index, *options)
    return graph_cache.find((plain_edge_index(edge_index),), build, *options).graph


def check_prepared(graph: Graph, num_nodes: int, model: str, has_conventions: bool) -> None:
    if not has_conventions:
        raise ValueError(
            f"graph was made with other conventions than {model}'s: use model.prepare(edge_index, num_nodes)"
        )
    if graph.num_nodes != num_nodes:
        raise ValueError(f"x has {num_nodes} rows, but graph has {graph.num_nodes} nodes")

"""The graph of a model that was called with a bare `edge_index`."""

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

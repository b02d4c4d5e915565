"""The vectors of node numbers that a program gathers and sums by, each examined once in a run."""

from __future__ import annotations

import threading
from functools import cached_property

import torch
from torch import Tensor

from fastfagcn.checks import PLAIN_TYPES
from fastfagcn.graph.cache import graph_cache
from fastfagcn.graph.conventions import Conventions
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.layout import MAX_SIZE
from fastfagcn.kernels.streams import is_capturing

# With fewer edges, preparing a graph costs more than the kernels save.
FEWEST_EDGES = 512


class Index:
    """One end of every edge, as numbers below `count`."""

    def __init__(self, tensor: Tensor, count: int) -> None:
        self.tensor, self.count, self.edges = tensor, count, tensor.shape[0]
        self.graphs: dict[int, Graph] = {}  # into these nodes, by the id of the sources' Index

    @cached_property
    def degrees(self) -> Tensor:
        return torch.bincount(self.tensor, minlength=self.count)

    @cached_property
    def unread(self) -> Tensor:
        """The nodes that no edge names."""
        return self.degrees.logical_not().nonzero().squeeze(1)

    def graph_from(self, sources: Index) -> Graph:
        if (graph := self.graphs.get(id(sources))) is None:
            entry = graph_cache.find((sources.tensor, self.tensor), _prepare, sources.count, self.count)
            graph = self.graphs[id(sources)] = entry.graph
        return graph


def _prepare(sources: Tensor, targets: Tensor, num_sources: int, num_targets: int) -> Graph:
    return Graph.by_conventions(torch.stack([sources, targets]), Conventions(), num_sources, num_targets)


class _Known(threading.local):
    """The indices of the running graph, by address.

    An address is enough, since the run keeps each vector alive and passes copies of those that it edits.
    """

    indices: dict[tuple[object, ...], tuple[Tensor, Index | None]]


known = _Known()


def find_index(tensor: Tensor, count: int) -> Index | None:
    """None if torch should handle this index, as when it counts from the end or is out of range."""
    tensor = tensor.as_tensor() if hasattr(tensor, "as_tensor") else tensor  # PyG's `Index`
    if (
        type(tensor) not in PLAIN_TYPES
        or not (tensor.is_cpu or tensor.is_cuda)
        or is_capturing(tensor.device)
    ):
        return None
    edges = tensor.shape[0]
    if not FEWEST_EDGES <= edges <= MAX_SIZE or count > MAX_SIZE:
        return None
    key = tensor.data_ptr(), edges, tensor.stride(0), tensor.dtype, count
    if key not in known.indices:
        vector = tensor.contiguous()
        lowest, highest = vector.aminmax()
        is_in_range = int(lowest) >= 0 and int(highest) < count
        known.indices[key] = tensor, Index(vector, count) if is_in_range else None
    return known.indices[key][1]

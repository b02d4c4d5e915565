"""The forms in which a layer takes a graph, behind one interface. Sparse matrices are in `matrices`."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from fastfagcn._compat import in_transform
from fastfagcn.checks import accumulator_dtype, check_dense, check_vector, checked_edge_index, scale_dtype
from fastfagcn.graph.cache import find_edge_index, graph_cache
from fastfagcn.graph.graph import Graph
from fastfagcn.graph.structure import ordinary_tensors
from fastfagcn.graph.weighting import (
    append_loops,
    is_readable,
    last_loop_positions,
    normalized_weights,
    replace_loops,
)
from fastfagcn.kernels.sort_edges import check_range
from fastfagcn.nn.pyg.conventions import Conventions
from fastfagcn.nn.pyg.edge_attributes import FillValue, check_edge_attr, loop_attributes, with_loop_attributes
from fastfagcn.ops.dispatch import is_traced
from fastfagcn.ops.graph_handle import TracedGraph, checked_edges
from fastfagcn.ops.operands import check_one_kind_of_node


class Edges(ABC):
    """A checked graph argument, together with the layer's conventions."""

    tensor_names: ClassVar[tuple[str, ...]] = ()  # the attributes whose contents identify the graph
    argument: Any  # the caller's own object
    conventions: Conventions
    device: torch.device
    num_targets: int | None = None  # set if the targets may be fewer or more than the nodes
    weights: Tensor | None = None  # one for each given edge
    weight_dtype: torch.dtype | None = None  # set if it widens the output, as it would in PyG
    is_trained = False  # whether the weights need gradients
    graph: Graph | None = None  # set once prepared

    @abstractmethod
    def prepare(self, x: Tensor) -> Graph:
        """The graph for the fused ops on features `x`."""

    @abstractmethod
    def explicit(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """That graph's `edge_index` and final weights, by operations that any transform can follow."""

    @abstractmethod
    def attributes(self, edge_attr: Tensor | None, fill_value: FillValue) -> Tensor | None:
        """`edge_attr` with a row for each edge of that graph. Call this before `prepare`."""

    def in_given_form(self, index: Tensor, values: Tensor) -> Any:
        """The graph's `edge_index` in the caller's form. Only a matrix holds the values."""
        return index

    def with_attention(self, index: Tensor, alpha: Tensor) -> Any:
        """The second result of a call with `return_attention_weights`."""
        return self.in_given_form(index, alpha), alpha

    def device_error(self, x: Tensor) -> ValueError:
        return ValueError(f"edge_index is on {self.device}, but x is on {x.device}: move it with .to()")

    def tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.tensor_names if getattr(self, name) is not None]

    def own_data(self, device: torch.device) -> None:
        """Replace the tensors by copies on `device`, which can be trained on even after inference mode."""
        self.device, self.graph, self.is_trained = device, None, False
        with nullcontext() if torch.compiler.is_compiling() else ordinary_tensors():
            for name in self.tensor_names:
                if getattr(self, name) is not None:
                    setattr(self, name, getattr(self, name).detach().to(device, copy=True))

    def take_weights(self, weights: Tensor, num_edges: int) -> None:
        """Check `edge_weight`, which may also be a row, a column or a single value."""
        check_dense("edge_weight", weights)
        if weights.dim() == 0:
            weights = weights.to(self.device) if weights.is_cpu else weights
        else:
            self.weight_dtype = weights.dtype
        if weights.dim() == 2 and 1 in weights.shape:
            weights = weights.flatten()
        if weights.dim() == 0 or weights.shape == (1,):
            weights = weights.expand(num_edges)
        check_vector("edge_weight", weights, num_edges, self.device, "edge")
        self.weights, self.is_trained = weights, weights.requires_grad


class IndexEdges(Edges):
    """An integer tensor of shape (2, E), or an `EdgeIndex`."""

    tensor_names = ("index", "weights")
    is_undirected: bool | None = None  # set only for an EdgeIndex
    num_final_edges = -1  # once they have been counted

    def __init__(self, index: Tensor, weights: Tensor | None, conventions: Conventions) -> None:
        self.argument, self.conventions, self.device = index, conventions, index.device
        self.num_targets = conventions.num_targets
        if isinstance(index, EdgeIndex):
            self.is_undirected, index = index.is_undirected, index.as_tensor()
        self.index = checked_edge_index(index)
        if weights is not None:
            self.take_weights(weights, index.shape[1])

    def prepare(self, x: Tensor) -> Graph:
        graph, conventions = self.graph, self.conventions
        if self.weights is not None and conventions.normalize:
            return self._prepare_normalized(x, self.weights) if graph is None else graph
        if graph is None and is_traced(x):
            graph = self._traced()
        elif graph is None:
            entry = find_edge_index(
                self.index,
                conventions.num_nodes,
                conventions.self_loops,
                conventions.normalize,
                conventions.reverse,
                conventions.num_targets,
            )
            (self.index,) = entry.copies
            graph = self.graph = entry.graph
        return graph if self.weights is None else graph.with_weights(self.weights)

    def _traced(self) -> Graph:
        conventions = self.conventions
        return TracedGraph(
            self.index,
            conventions.num_nodes,
            conventions.self_loops,
            conventions.normalize,
            conventions.reverse,
            conventions.num_targets,
            self.num_final_edges,
        )

    def _prepare_normalized(self, x: Tensor, given: Tensor) -> Graph:
        if is_traced(x) or self.is_trained:
            # Only the structure is cached, under the caller's own tensor: a temporary one would be evicted.
            _, weights = self._normalized(given)
            nodes, reverse = self.conventions.num_nodes, self.conventions.reverse
            loops = self.conventions.self_loops
            graph = (
                TracedGraph(self.index, nodes, reverse=reverse, extra_loops=loops)
                if is_traced(x)
                else find_edge_index(self.index, nodes, reverse=reverse, extra_loops=loops).graph
            )
            return graph.with_weights(weights)
        entry = graph_cache.find((self.index, given), _build_normalized, self.conventions)
        (self.index, self.weights), self.graph = entry.copies, entry.graph
        return entry.graph

    def _normalized(self, given: Tensor) -> tuple[Tensor, Tensor]:
        """Edges and final weights. A replaced loop stays at weight 0, so no size depends on the data."""
        num_nodes = self.conventions.num_nodes
        index, weights = self.checked_index(), given.to(accumulator_dtype(given.dtype))
        if self.conventions.self_loops:
            with_default = torch.cat([weights, weights.new_full((1,), self.conventions.loop_weight)])
            of_loops = with_default[last_loop_positions(index, num_nodes)]
            weights = torch.cat([weights.masked_fill(index[0] == index[1], 0), of_loops])
            index = append_loops(index, num_nodes)
        return index, normalized_weights(index, weights, num_nodes, "with this edge_weight, node {}")

    def checked_index(self) -> Tensor:
        """An int64 copy of the given edges, with the sources first."""
        conventions = self.conventions
        counts = conventions.num_nodes, conventions.num_receivers
        counts = counts[::-1] if conventions.reverse else counts
        if torch.compiler.is_compiling() and not in_transform():  # only an op can check a compiled call
            index = checked_edges(self.index, *counts)
        else:
            check_node_numbers(self.index, *counts)
            index = self.index.to(torch.int64, copy=True)
        return index.flip(0) if conventions.reverse else index

    def explicit(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        conventions = self.conventions
        if self.weights is not None and conventions.normalize:
            index, weights = self._normalized(self.weights)
            if conventions.self_loops:
                is_added = torch.arange(index.shape[1], device=index.device) >= self.index.shape[1]
                kept = ((index[0] != index[1]) | is_added).nonzero().squeeze(1)
                index, weights = index[:, kept], weights[kept]
            return index, weights.to(dtype)
        if torch.compiler.is_compiling() and not in_transform():
            index = (self._traced() if self.graph is None else self.graph).edge_index
        else:
            index = self.checked_index()
            index = replace_loops(index, conventions.num_loops) if conventions.self_loops else index
        if self.weights is not None:
            return index, self.weights.to(dtype)
        if conventions.normalize:
            return gcn_norm(index, None, conventions.num_nodes, False, False, "source_to_target", dtype)
        return index, torch.ones_like(index[0], dtype=dtype)

    def attributes(self, edge_attr: Tensor | None, fill_value: FillValue) -> Tensor | None:
        if edge_attr is None:
            return None
        check_edge_attr(edge_attr, self.index.shape[1], self.device)
        if not self.conventions.self_loops:
            return edge_attr
        # PyG fills a loop from the edges that have its node in row 1, whatever the flow.
        index = self.in_given_form(self.checked_index(), edge_attr)
        _, edge_attr = with_loop_attributes(index, edge_attr, fill_value, self.conventions)
        self.num_final_edges = edge_attr.shape[0]
        return edge_attr

    def in_given_form(self, index: Tensor, values: Tensor) -> Tensor:
        return index.flip(0) if self.conventions.reverse else index

    def with_attention(self, index: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
        if self.argument is not None and not self.conventions.self_loops:
            return self.argument, alpha
        index = self.in_given_form(index, alpha)
        if self.is_undirected is not None:
            size = self.conventions.num_nodes, self.conventions.num_receivers
            size = size[::-1] if self.conventions.reverse else size
            index = EdgeIndex(index, sparse_size=size, is_undirected=self.is_undirected)
        return index, alpha


def _build_normalized(index: Tensor, weights: Tensor, conventions: Conventions) -> Graph:
    dtype = accumulator_dtype(weights.dtype) if weights.is_floating_point() else scale_dtype(weights.device)
    index, weights = IndexEdges(index, weights, conventions).explicit(dtype)
    return Graph(index, conventions.num_nodes, weights, self_loops=False, normalize=False)


class GraphEdges(Edges):
    """A `Graph`, which must have been made with the layer's conventions."""

    graph: Graph

    def __init__(self, graph: Graph, weights: Tensor | None, conventions: Conventions) -> None:
        self.argument, self.conventions, self.device = graph, conventions, graph.device
        graph = graph if conventions.uses_weights else graph.without_weights()
        _check_conventions(graph, conventions)
        if graph.num_targets != conventions.num_nodes:
            self.num_targets = graph.num_targets
        if weights is not None:
            if conventions.normalize:
                raise ValueError(
                    "edge_weight cannot be normalised beside a Graph: give it to Graph(...) instead"
                )
            self.take_weights(weights, graph.num_edges)
        self.graph = graph if self.weights is None else graph.with_weights(self.weights)

    def prepare(self, x: Tensor) -> Graph:
        return self.graph

    def explicit(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.graph.edge_index, self.graph.weights(dtype)

    def attributes(self, edge_attr: Tensor | None, fill_value: FillValue) -> Tensor | None:
        if edge_attr is None:
            return None
        graph = self.graph
        num_given = graph.num_edges - graph.num_targets * graph.self_loops
        check_edge_attr(
            edge_attr, num_given, self.device, "edge that is not a loop" if graph.self_loops else "edge"
        )
        if not graph.self_loops:
            return edge_attr
        of_loops = loop_attributes(graph.edge_index[:, :num_given], edge_attr, fill_value, self.conventions)
        return torch.cat([edge_attr, of_loops])


def _check_conventions(graph: Graph, conventions: Conventions) -> None:
    self_loops, normalize = conventions.self_loops, conventions.normalize
    if conventions.num_targets is None:
        check_one_kind_of_node(graph)
    elif graph.num_targets != conventions.num_targets:
        raise ValueError(
            f"x has {conventions.num_targets} targets, but edge_index is a Graph with {graph.num_targets}"
        )
    if graph.self_loops != self_loops or (graph.normalize != normalize and not graph.has_final_weights):
        raise ValueError(
            f"edge_index is a Graph with self_loops={graph.self_loops} and normalize={graph.normalize}, "
            f"but this layer needs Graph(..., self_loops={self_loops}, normalize={normalize})"
        )
    if graph.num_nodes != conventions.num_nodes:
        raise ValueError(
            f"x has {conventions.num_nodes} nodes, but edge_index is a Graph of {graph.num_nodes}"
        )
    if conventions.loop_weight != 1 and self_loops and graph.normalize and graph.has_given_weights:
        raise ValueError(
            "improved=True cannot change the loops of a weighted Graph: pass edge_index and edge_weight, "
            "or give the Graph loops of weight 2 and use improved=False"
        )


def check_node_numbers(index: Tensor, first_count: int, second_count: int) -> None:
    """Check the range of both rows of an edge list that no `Graph` is made from, if they can be read."""
    if is_readable(index):
        with ordinary_tensors():
            check_range(torch.func.debug_unwrap(index), first_count, second_count)

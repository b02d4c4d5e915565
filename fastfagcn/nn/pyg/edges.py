"""The forms in which a layer takes a graph, behind one interface. Sparse matrices are in `matrices`."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from fastfagcn._compat import in_transform
from fastfagcn.checks import check_dense, check_vector, checked_edge_index
from fastfagcn.graph.cache import find_edge_index
from fastfagcn.graph.graph import Graph
from fastfagcn.graph.structure import ordinary_tensors
from fastfagcn.kernels.sort_edges import check_range
from fastfagcn.ops.dispatch import is_traced
from fastfagcn.ops.graph_handle import TracedGraph
from fastfagcn.ops.operands import check_one_kind_of_node


class Conventions(NamedTuple):
    """How a layer reads a graph."""

    num_nodes: int
    self_loops: bool = False
    normalize: bool = False
    reverse: bool = False  # whether row 1 of an `edge_index` holds the sources


class Edges(ABC):
    """A checked graph argument, together with the layer's conventions."""

    tensor_names: ClassVar[tuple[str, ...]] = ()  # the attributes whose contents identify the graph
    argument: Any  # the caller's own object
    conventions: Conventions
    device: torch.device
    num_targets: int | None = None  # set if only the first nodes receive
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

    def in_given_form(self, index: Tensor, values: Tensor) -> Any:
        """The graph's `edge_index` in the caller's form. Only a matrix holds the values."""
        return index

    def with_attention(self, index: Tensor, alpha: Tensor) -> Any:
        """The second result of a call with `return_attention_weights`."""
        return self.in_given_form(index, alpha), alpha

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
    """An integer tensor of shape (2, E), or an `EdgeIndex`. Weights are used as they are given."""

    tensor_names = ("index", "weights")
    is_undirected: bool | None = None  # set only for an EdgeIndex

    def __init__(self, index: Tensor, weights: Tensor | None, conventions: Conventions) -> None:
        self.argument, self.conventions, self.device = index, conventions, index.device
        if isinstance(index, EdgeIndex):
            self.is_undirected, index = index.is_undirected, index.as_tensor()
        self.index = checked_edge_index(index)
        if weights is not None:
            self.take_weights(weights, index.shape[1])

    def prepare(self, x: Tensor) -> Graph:
        graph = self.graph
        if graph is None and is_traced(x):
            graph = TracedGraph(self.index, *self.conventions)
        elif graph is None:
            entry = find_edge_index(self.index, *self.conventions)
            (self.index,) = entry.copies
            graph = self.graph = entry.graph
        return graph if self.weights is None else graph.with_weights(self.weights)

    def explicit(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        conventions = self.conventions
        if torch.compiler.is_compiling() and not in_transform():  # only an op can check a compiled call
            graph = TracedGraph(self.index, *conventions) if self.graph is None else self.graph
            index, add_loops = graph.edge_index, False
        else:
            check_node_numbers(self.index, conventions.num_nodes)
            index, add_loops = self.index.long(), conventions.self_loops
            index = index.flip(0) if conventions.reverse else index.clone()
        if self.weights is None:
            return gcn_norm(index, None, conventions.num_nodes, False, add_loops, "source_to_target", dtype)
        return index, self.weights.to(dtype)

    def in_given_form(self, index: Tensor, values: Tensor) -> Tensor:
        return index.flip(0) if self.conventions.reverse else index

    def with_attention(self, index: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
        if self.argument is not None and not self.conventions.self_loops:
            return self.argument, alpha
        index = self.in_given_form(index, alpha)
        if self.is_undirected is not None:
            size = (self.conventions.num_nodes,) * 2
            index = EdgeIndex(index, sparse_size=size, is_undirected=self.is_undirected)
        return index, alpha


class GraphEdges(Edges):
    """A `Graph`, which must have been made with the layer's conventions."""

    graph: Graph

    def __init__(self, graph: Graph, weights: Tensor | None, conventions: Conventions) -> None:
        num_nodes, self_loops, normalize, _ = conventions
        check_one_kind_of_node(graph)
        if graph.self_loops != self_loops or (graph.normalize != normalize and not graph.has_final_weights):
            raise ValueError(
                f"edge_index is a Graph with self_loops={graph.self_loops} and normalize={graph.normalize}, "
                f"but this layer needs Graph(..., self_loops={self_loops}, normalize={normalize})"
            )
        if graph.num_nodes != num_nodes:
            raise ValueError(f"x has {num_nodes} nodes, but edge_index is a Graph of {graph.num_nodes}")
        self.argument, self.conventions, self.device = graph, conventions, graph.device
        if graph.num_targets != num_nodes:
            self.num_targets = graph.num_targets
        if weights is not None:
            self.take_weights(weights, graph.num_edges)
        self.graph = graph if self.weights is None else graph.with_weights(self.weights)

    def prepare(self, x: Tensor) -> Graph:
        return self.graph

    def explicit(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.graph.edge_index, self.graph.weights(dtype)


def check_node_numbers(index: Tensor, num_nodes: int) -> None:
    """Check the range of an edge list that no `Graph` is made from, unless its values cannot be read."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or index.is_meta:
        return
    index = torch.func.debug_unwrap(index)
    if index.dim() == 2:  # it has more under vmap
        with ordinary_tensors():
            check_range(index, num_nodes, num_nodes)

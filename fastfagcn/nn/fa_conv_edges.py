"""The forms in which `FAConv` takes a graph, behind one interface. Matrices are in `fa_conv_matrices`."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from fastfagcn.checks import check_dense, check_vector, checked_edge_index
from fastfagcn.graph.cache import find_edge_index
from fastfagcn.graph.graph import Graph
from fastfagcn.graph.structure import ordinary_tensors
from fastfagcn.kernels.sort_edges import check_range
from fastfagcn.ops.dispatch import is_traced
from fastfagcn.ops.fa_aggregate import fa_aggregate
from fastfagcn.ops.fa_coefficients import fa_coefficients
from fastfagcn.ops.graph_handle import TracedGraph
from fastfagcn.reference import sparse as reference


class Edges(ABC):
    """A checked graph argument, together with the layer's conventions."""

    num_nodes: int
    num_targets: int | None = None  # if only the first nodes receive
    tensors: tuple[Tensor, ...] = ()  # the contents that identify the graph
    weights: Tensor | None = None  # as given; in PyG a wider dtype here widens the output
    graph: Graph | None = None  # once prepared
    given: Tensor | None = None  # the caller's own object, where PyG would hand it back

    @abstractmethod
    def prepare(self) -> Graph:
        """The graph for the kernels."""

    @abstractmethod
    def explicit(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """`listed()` and each edge's final weight, by operations that any transform can follow."""

    def adjacency(self, listed: Tensor, values: Tensor) -> Any:
        """Listed edges in the caller's form. Only a matrix holds the values."""
        return listed

    def with_attention(self, listed: Tensor, alpha: Tensor) -> Any:
        """The second result of a call with `return_attention_weights`."""
        return self.adjacency(listed, alpha), alpha

    def aggregate(
        self,
        x: Tensor,
        gate: Tensor,
        x_0: Tensor | None,
        eps: float | Tensor,
        dropout: float,
        backend: str | None,
    ) -> Tensor:
        return fa_aggregate(x, self.prepare(), gate, None, x_0, eps, dropout, backend=backend)

    def listed(self) -> Tensor:
        """A new (2, E') tensor of sources and targets, loops included, in the order of the attention."""
        return self.prepare().edge_index

    def coefficients(self, x: Tensor, gate: Tensor, listed: Tensor, backend: str | None) -> Tensor:
        if self.graph is None:  # in a traced program
            return reference.fa_coefficients(x, listed, gate)
        return fa_coefficients(x, self.graph, gate, backend=backend)


class IndexEdges(Edges):
    """An integer tensor of shape (2, E), or an `EdgeIndex`."""

    is_undirected: bool | None = None  # only for an EdgeIndex

    def __init__(
        self,
        given: Tensor,
        weights: Tensor | None,
        num_nodes: int,
        self_loops: bool,
        normalize: bool,
        reverse: bool,
    ) -> None:
        self.given = given
        if isinstance(given, EdgeIndex):
            self.is_undirected, given = given.is_undirected, given.as_tensor()
        given = checked_edge_index(given)
        self.tensors = (given,)
        self.num_nodes = num_nodes
        self.self_loops, self.normalize, self.reverse = self_loops, normalize, reverse
        if weights is not None:
            self.weights = weights_per_edge(weights, given.shape[1], given.device)
        elif not normalize:
            raise ValueError("edge_weight is needed with normalize=False: pass it, or use normalize=True")

    def prepare(self) -> Graph:
        if self.graph is None:
            entry = find_edge_index(
                self.tensors[0], self.num_nodes, self.self_loops, self.normalize, self.reverse
            )
            self.tensors, self.graph = entry.copies, entry.graph
        if self.weights is None:
            return self.graph
        return self.graph.with_weights(self.weights.expand(self.graph.num_edges))

    def aggregate(
        self,
        x: Tensor,
        gate: Tensor,
        x_0: Tensor | None,
        eps: float | Tensor,
        dropout: float,
        backend: str | None,
    ) -> Tensor:
        if self.graph is not None or not is_traced(x):
            return fa_aggregate(x, self.prepare(), gate, None, x_0, eps, dropout, backend=backend)
        graph = self._handle()
        graph = graph if self.weights is None else graph.with_weights(self.weights.expand(graph.num_edges))
        return fa_aggregate(x, graph, gate, None, x_0, eps, dropout, backend=backend)

    def listed(self) -> Tensor:
        if self.graph is not None:
            return self.graph.edge_index
        return self._handle().edge_index

    def explicit(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling():
            index, add_loops = self.listed(), False
        else:
            check_node_numbers(self.tensors[0], self.num_nodes)
            index, add_loops = self.tensors[0].long(), self.self_loops
            index = index.flip(0) if self.reverse else index.clone()
        if self.weights is None:
            return gcn_norm(index, None, self.num_nodes, False, add_loops, "source_to_target", dtype)
        return index, self.weights.to(dtype).expand(index.shape[1])

    def adjacency(self, listed: Tensor, values: Tensor) -> Tensor:
        return listed.flip(0) if self.reverse else listed

    def with_attention(self, listed: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
        if self.given is not None and not self.self_loops:
            return self.given, alpha
        index = self.adjacency(listed, alpha)
        if self.is_undirected is not None:
            size = (self.num_nodes, self.num_nodes)
            index = EdgeIndex(index, sparse_size=size, is_undirected=self.is_undirected)
        return index, alpha

    def _handle(self) -> Graph:
        return TracedGraph(self.tensors[0], self.num_nodes, self.self_loops, self.normalize, self.reverse)


class GraphEdges(Edges):
    """A `Graph`, which must have been made with the layer's conventions."""

    graph: Graph

    def __init__(
        self, graph: Graph, weights: Tensor | None, num_nodes: int, self_loops: bool, normalize: bool
    ) -> None:
        if graph.self_loops != self_loops or (graph.normalize != normalize and not graph.has_final_weights):
            raise ValueError(
                f"edge_index is a Graph with self_loops={graph.self_loops} and normalize={graph.normalize}, "
                f"but this layer needs Graph(..., self_loops={self_loops}, normalize={normalize})"
            )
        if graph.num_nodes != num_nodes:
            raise ValueError(f"x has {num_nodes} nodes, but edge_index is a Graph of {graph.num_nodes}")
        self.num_nodes = num_nodes
        if graph.num_targets != num_nodes:
            self.num_targets = graph.num_targets
        if weights is not None:
            self.weights = weights_per_edge(weights, graph.num_edges, graph.device)
            graph = graph.with_weights(self.weights.expand(graph.num_edges))
        self.graph = graph

    def prepare(self) -> Graph:
        return self.graph

    def explicit(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.graph.edge_index, self.graph.weights(dtype)


def weights_per_edge(weights: Tensor, num_edges: int, device: torch.device) -> Tensor:
    """Check `edge_weight`, and return it with shape (E,), (1,) or ()."""
    check_dense("edge_weight", weights)
    if weights.dim() == 2 and 1 in weights.shape:
        weights = weights.flatten()
    if weights.dim() == 0 and weights.is_cpu:
        weights = weights.to(device)
    is_single = weights.dim() == 0 or weights.shape == (1,)
    check_vector(
        "edge_weight", weights.expand(num_edges) if is_single else weights, num_edges, device, "edge"
    )
    return weights


def check_node_numbers(index: Tensor, num_nodes: int) -> None:
    """Check an edge list that no `Graph` is made from."""
    index = torch.func.debug_unwrap(index)
    if index.dim() == 2 and not (index.is_meta or torch.jit.is_tracing()):
        with ordinary_tensors():
            check_range(index, num_nodes, num_nodes)

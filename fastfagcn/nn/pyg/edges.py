"""The forms in which a layer takes a graph, behind one interface. Sparse matrices are in `matrices`."""

from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from fastfagcn._compat import in_transform, replaced
from fastfagcn.checks import check_dense, check_vector, checked_edge_index, scale_dtype
from fastfagcn.graph.cache import find_edge_index, graph_cache
from fastfagcn.graph.conventions import Conventions, is_readable, non_loops
from fastfagcn.graph.graph import Graph
from fastfagcn.graph.structure import ordinary_tensors
from fastfagcn.kernels.sort_edges import check_range
from fastfagcn.nn.pyg.edge_attributes import FillValue, check_edge_attr, with_loop_attributes
from fastfagcn.ops.dispatch import is_traced
from fastfagcn.ops.graph_handle import TracedGraph, checked_edges
from fastfagcn.ops.operands import check_one_kind_of_node

# The layer's conventions, its number of nodes, and the number of targets if those are counted apart.
Reading = tuple[Conventions, int, int | None]

_DEGREES = "the degrees from edge_weight"


class Edges:
    """A layer's checked graph argument, with the conventions and the numbers of nodes that it is read by."""

    tensor_names: ClassVar[tuple[str, ...]] = ()  # the attributes whose contents identify the graph
    layout = "edge_index"
    argument: Any  # the caller's own object
    conventions: Conventions
    device: torch.device
    num_nodes: int
    num_targets: int | None  # set if they are counted apart from the nodes, which are then the sources
    weights: Tensor | None = None  # one for each given edge
    weight_dtype: torch.dtype | None = None  # set if it widens the output, as it would in PyG
    graph: Graph | None = None  # set once prepared

    def prepare(self, x: Tensor) -> Graph:
        """The graph for the fused ops on features `x`."""
        raise NotImplementedError

    def explicit(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """That graph's `edge_index` and final weights, by operations that any transform can follow."""
        raise NotImplementedError

    def attributes(self, edge_attr: Tensor | None, fill_value: FillValue) -> Tensor | None:
        """`edge_attr` with a row for each edge of that graph. Call this before `prepare`."""
        raise NotImplementedError

    def in_given_form(self, index: Tensor, values: Tensor) -> Any:
        """The graph's `edge_index` in the caller's form. Only a matrix holds the values."""
        return self.conventions.oriented(index)

    def with_attention(self, index: Tensor, alpha: Tensor) -> Any:
        """The second result of a call with `return_attention_weights`."""
        return self.in_given_form(index, alpha), alpha

    @property
    def counts(self) -> tuple[int, int]:
        """How many nodes each row of the given edges can name."""
        num_targets = self.num_nodes if self.num_targets is None else self.num_targets
        return self.conventions.in_row_order(self.num_nodes, num_targets)

    @property
    def size(self) -> tuple[int, int] | None:
        """The argument of that name for PyG's `propagate`."""
        return None if self.num_targets is None else self.counts

    @property
    def num_loops(self) -> int:
        """Loops join the numbers that both a source and a target have."""
        return self.num_nodes if self.num_targets is None else min(self.num_nodes, self.num_targets)

    @property
    def is_trained(self) -> bool:
        return self.weights is not None and self.weights.requires_grad

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.tensor_names if getattr(self, name) is not None}

    def own_data(self, device: torch.device) -> None:
        """Replace the tensors by copies on `device`, which can be trained on even after inference mode."""
        self.device, self.graph = device, None
        with nullcontext() if torch.compiler.is_compiling() else ordinary_tensors():
            for name, tensor in self.tensors().items():
                setattr(self, name, tensor.detach().to(device, copy=True))

    def _prepare_constant(self, dtype: torch.dtype) -> Graph:
        """The graph of `explicit(dtype)` from the cache, whose copies replace the caller's tensors here."""
        tensors = self.tensors()

        def build(*copies: Tensor) -> Graph:
            vars(self).update(zip(tensors, copies, strict=True))
            index, weights = self.explicit(dtype)
            given = None if self.weights is None else weights
            if self.num_targets is None:
                return Graph(index, self.num_nodes, given, self_loops=False, normalize=False)
            return Graph.bipartite(index, self.num_nodes, self.num_targets, given, normalize=False)

        kind = self.layout, *tensors, self.conventions, self.num_nodes, self.num_targets, dtype
        entry = graph_cache.find(tuple(tensors.values()), build, kind=kind)
        vars(self).update(zip(tensors, entry.copies, strict=True), graph=entry.graph)
        return entry.graph

    def _replace_loops(self, index: Tensor, edge_attr: Tensor, fill_value: FillValue) -> Tensor:
        """The attributes of the edges of `index` that are not loops, and then those of the added loops."""
        kept = non_loops(index)
        index, edge_attr = index.index_select(1, kept), edge_attr.index_select(0, kept)
        return with_loop_attributes(index, edge_attr, fill_value, self.num_loops, self.counts[1])

    def _take_weights(self, weights: Tensor, num_edges: int) -> None:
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
        self.weights = weights


class IndexEdges(Edges):
    """An integer tensor of shape (2, E), or an `EdgeIndex`."""

    tensor_names = ("index", "weights")
    is_undirected: bool | None = None  # set only for an EdgeIndex
    num_final_edges = -1  # once they have been counted

    def __init__(self, index: Tensor, weights: Tensor | None, reading: Reading) -> None:
        self.argument, (self.conventions, self.num_nodes, self.num_targets) = index, reading
        if isinstance(index, EdgeIndex):
            self.is_undirected, index = index.is_undirected, index.as_tensor()
        self.index, self.device = checked_edge_index(index), index.device
        if weights is not None:
            self._take_weights(weights, index.shape[1])

    def prepare(self, x: Tensor) -> Graph:
        conventions, weights = self.conventions, self.weights
        if weights is not None and conventions.normalize:
            if self.graph is not None:
                return self.graph
            if not (is_traced(x) or weights.requires_grad):
                is_narrow = weights.is_floating_point() and weights.itemsize <= 4
                return self._prepare_constant(torch.float32 if is_narrow else scale_dtype(x.device))
            # Such weights are normalised on every call, and only the edges are prepared.
            _, weights = conventions.weighed(self._checked_index(), weights, self.num_nodes, _DEGREES)
            conventions = replaced(conventions, normalize=False, keeps_given_loops=True)
        graph, nodes = self.graph, (self.num_nodes, self.num_targets)
        if graph is None and is_traced(x):
            graph = TracedGraph(self.index, conventions, *nodes, self.num_final_edges)
        elif graph is None:
            entry = find_edge_index(self.index, conventions, *nodes)
            graph = entry.graph
            if weights is None:  # A layer with cached=True then keeps the cache's copy, and makes no other.
                (self.index,), self.graph = entry.copies, graph
        return graph if weights is None else graph.with_weights(weights)

    def _checked_index(self) -> Tensor:
        """An int64 copy of the given edges, with the sources first."""
        if torch.compiler.is_compiling() and not in_transform():  # only an op can check a compiled call
            return self.conventions.oriented(checked_edges(self.index, *self.counts))
        check_node_numbers(self.index, *self.counts)
        return self.conventions.oriented(self.index.to(torch.int64, copy=True))

    def explicit(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        conventions, weights = self.conventions, self.weights
        if weights is not None:
            given = self._checked_index()
            index, weights = conventions.weighed(given, weights, self.num_nodes, _DEGREES)
            if conventions.self_loops:  # The replaced loops are still in their places.
                added = torch.arange(self.num_nodes, device=self.device) + given.shape[1]
                kept = torch.cat([non_loops(given), added])
                index, weights = index[:, kept], weights[kept]
            return index, weights.to(dtype)
        if torch.compiler.is_compiling() and not in_transform():
            index = self.prepare(self.index).edge_index
        else:
            index = conventions.with_loops(self._checked_index(), self.num_loops)
        if conventions.normalize:  # PyG's own operations, for which every exporter has a translation
            return gcn_norm(index, None, self.num_nodes, False, False, "source_to_target", dtype)
        return index, torch.ones_like(index[0], dtype=dtype)

    def attributes(self, edge_attr: Tensor | None, fill_value: FillValue) -> Tensor | None:
        if edge_attr is not None:
            check_edge_attr(edge_attr, self.index.shape[1], self.device)
        if edge_attr is not None and self.conventions.self_loops:
            # PyG fills a loop from the edges that have its node in row 1, whatever the flow.
            given = self.conventions.oriented(self._checked_index())
            edge_attr = self._replace_loops(given, edge_attr, fill_value)
            self.num_final_edges = edge_attr.shape[0]
        return edge_attr

    def with_attention(self, index: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
        if self.argument is not None and not self.conventions.self_loops:
            return self.argument, alpha
        index = self.conventions.oriented(index)
        if self.is_undirected is not None:
            index = EdgeIndex(index, sparse_size=self.counts, is_undirected=self.is_undirected)
        return index, alpha


class GraphEdges(Edges):
    """A `Graph`, which must have been made with the layer's conventions."""

    graph: Graph

    def __init__(self, graph: Graph, weights: Tensor | None, reading: Reading) -> None:
        conventions, nodes, targets = reading
        if targets is None:
            check_one_kind_of_node(graph)
        elif graph.num_targets != targets:
            raise ValueError(f"x has {targets} targets, but edge_index is a Graph with {graph.num_targets}")
        _check_conventions(graph, conventions)
        if graph.num_nodes != nodes:
            raise ValueError(f"x has {nodes} nodes, but edge_index is a Graph of {graph.num_nodes}")
        self.argument, self.graph, self.conventions, self.device = graph, graph, conventions, graph.device
        self.num_nodes, self.num_targets = nodes, None if graph.num_targets == nodes else graph.num_targets
        if weights is not None:
            if conventions.normalize:
                raise ValueError("edge_weight cannot be normalised beside a Graph: give it to Graph(...)")
            self._take_weights(weights, graph.num_edges)

    def prepare(self, x: Tensor | None) -> Graph:
        return self.graph if self.weights is None else self.graph.with_weights(self.weights)

    def explicit(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return self.graph.edge_index, self.prepare(None).weights(dtype)

    def attributes(self, edge_attr: Tensor | None, fill_value: FillValue) -> Tensor | None:
        graph = self.graph
        num_given = graph.num_edges - graph.num_targets * graph.self_loops
        if edge_attr is not None:
            check_edge_attr(edge_attr, num_given, self.device, "edge that is not an added loop")
        if edge_attr is None or not graph.self_loops:
            return edge_attr
        ends = graph.edge_index[:, :num_given]
        return with_loop_attributes(ends, edge_attr, fill_value, graph.num_targets, graph.num_targets)


def _check_conventions(graph: Graph, conventions: Conventions) -> None:
    """Final weights suit any layer, as their maker has normalised them already."""
    wanted = [f"self_loops={conventions.self_loops}"] if graph.self_loops != conventions.self_loops else []
    if graph.normalize != conventions.normalize and not graph.has_final_weights:
        wanted.append(f"normalize={conventions.normalize}")
    if wanted:
        options = ", ".join(wanted)
        raise ValueError(
            f"edge_index has other conventions, and this layer needs Graph(..., {options}). "
            f"If it comes from a NeighborSampler or a GraphPart, pass {options} to that"
        )
    if conventions.loop_weight != 1 and graph.self_loops and graph.normalize and graph.has_given_weights:
        raise ValueError(
            "improved=True cannot change the loops of a weighted Graph: pass edge_index and edge_weight, "
            "or give the Graph loops of weight 2 and use improved=False"
        )


def check_node_numbers(index: Tensor, first_count: int, second_count: int) -> None:
    """Check the range of both rows of an edge list that no `Graph` is made from, if they can be read."""
    if is_readable(index):
        with ordinary_tensors():
            check_range(torch.func.debug_unwrap(index), first_count, second_count)

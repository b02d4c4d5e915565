"""The prepared graph that all ops take."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.functional import pad

from fastfagcn._compat import count_dispatch_modes, in_transform
from fastfagcn.checks import (
    PLAIN_TYPES,
    accumulator_dtype,
    check_count,
    check_plain,
    check_vector,
    checked_edge_index,
    scale_dtype,
)
from fastfagcn.graph.conventions import (
    Conventions,
    Normalization,
    inverse_roots,
    last_loops,
    non_loops,
    weighted_degrees,
)
from fastfagcn.graph.movable import Device, Movable, move
from fastfagcn.graph.sparse_matrices import matrix_entries
from fastfagcn.graph.structure import Structure, ordinary_tensors
from fastfagcn.kernels.layout import Adjacency, Layout, ListedLayout
from fastfagcn.kernels.sort_edges import check_range
from fastfagcn.kernels.streams import is_capturing, keep_for_current_stream, share_between_streams

# Copying the weights into the order of the lists costs about as much as this many calls lose without it.
_USES_BEFORE_LISTING_WEIGHTS = 2
# Listing the scales takes a number for each edge, which on a larger graph would cost too much memory.
_MOST_EDGES_TO_LIST_SCALES = 1 << 24


class Graph(Movable):
    """A graph prepared once for the kernels, in PyG's conventions. It owns its data.

    The edge j→i is the column (j, i) of `edge_index`. Duplicate edges count separately.

    Args:
        edge_index: integers, shape (2, E).
        num_nodes: the number of nodes, n.
        edge_weight: shape (E,); 1 by default. A tensor that requires a gradient is kept, not copied, and is
            read and normalised anew on every call.
        self_loops: replace any given loops by one for each target, placed after the other edges.
        normalize: divide the weight of j→i by √(d_i d_j), with d the weighted in-degree, or with "mean" by
            d_i. Degree 0 gives 0.
        num_targets: only the first m nodes receive, so results have m rows.
        degrees: shape (n,); replaces the counted d, loops included. For a subgraph, pass the full graph's.

    >>> graph = Graph(torch.tensor([[0, 1], [1, 0]]), 2)
    >>> graph.edge_index.tolist(), graph.edge_weight.tolist()
    ([[0, 1, 0, 1], [1, 0, 0, 1]], [0.5, 0.5, 0.5, 0.5])
    """

    # The weight of j→i is _weights[edge] · _target_scale[i] · _source_scale[j]. Absent factors are 1.
    _structure: Structure
    _weights: Tensor | None = None
    _target_scale: Tensor | None = None
    _source_scale: Tensor | None = None
    # Trainable weights stay as given. On each call they are put in the order of `edge_index` if there are
    # `_positions`, and divided by their degrees if `_normalize_late` is set.
    _positions: Tensor | None = None
    _normalize_late = False
    # Constant weights and scales are private copies. Nothing can change them, so a further copy in the order
    # of the lists cannot go stale.
    _owns_weights, _uses_of_weights = False, 0
    _listed_weights: tuple[Tensor, ...] = ()
    self_loops = False
    normalize: Normalization = False
    is_bipartite = False

    def __init__(
        self,
        edge_index: Tensor,
        num_nodes: int,
        edge_weight: Tensor | None = None,
        self_loops: bool = True,
        normalize: Normalization = True,
        *,
        num_targets: int | None = None,
        degrees: Tensor | None = None,
    ) -> None:
        edge_index, conventions = plain_edge_index(edge_index), Conventions.checked(self_loops, normalize)
        check_count("num_nodes", num_nodes)
        num_targets = num_nodes if num_targets is None else num_targets
        check_count("num_targets", num_targets)
        if num_targets > num_nodes:
            raise ValueError(f"num_targets must be at most num_nodes ({num_nodes}), got {num_targets}")
        if degrees is not None:
            if not normalize:
                raise ValueError("degrees has no effect with normalize=False")
            check_vector("degrees", degrees, num_nodes, edge_index.device, "node")
            check_plain("degrees", degrees)
        self._prepare(edge_index, conventions, int(num_nodes), int(num_targets), edge_weight, degrees)
        lacks_degrees = self.normalize is True and not self_loops and degrees is None
        if lacks_degrees and num_targets < num_nodes and self.outgoing.offsets[num_targets] < self.num_edges:
            raise ValueError(
                f"the nodes past num_targets={num_targets} have in-degree 0, so their edges weigh 0: "
                "pass the full graph's degrees=, or use Graph.bipartite, which counts out-degrees"
            )

    @classmethod
    def undirected(cls, edge_index: Tensor, num_nodes: int, normalize: Normalization = True) -> Graph:
        """The FAGCN authors' conventions: each edge in both directions and once, no loops, normalised."""
        return cls.by_conventions(edge_index, Conventions.checked(False, normalize, True), num_nodes)

    @classmethod
    def bipartite(
        cls,
        edge_index: Tensor,
        num_sources: int,
        num_targets: int,
        edge_weight: Tensor | None = None,
        normalize: Normalization = True,
    ) -> Graph:
        """Edges from one kind of node to another, each kind numbered from 0. No loops are added or removed.

        `normalize` divides the weight of j→i by √(in-degree_i · out-degree_j), or with "mean" by the
        in-degree. `num_nodes` of the result counts the sources.

        >>> Graph.bipartite(torch.tensor([[0, 1], [2, 2]]), 2, 3, normalize="mean").edge_weight.tolist()
        [0.5, 0.5]
        """
        edge_index, conventions = plain_edge_index(edge_index), Conventions.checked(False, normalize)
        check_count("num_sources", num_sources)
        check_count("num_targets", num_targets)
        graph = cls.__new__(cls)
        graph.is_bipartite = True
        return graph._prepare(edge_index, conventions, int(num_sources), int(num_targets), edge_weight)

    @classmethod
    def from_sparse(cls, matrix: Tensor, self_loops: bool = False, normalize: Normalization = False) -> Graph:
        """The graph of a `torch.sparse` matrix in any layout. By default `spmm(x, graph)` is `matrix @ x`.

        The entry (i, j) is the weight of the edge j→i. Values that require a gradient get it. A square matrix
        takes `self_loops` and `normalize` as `Graph` does, and any other gives a `Graph.bipartite`.

        >>> graph = Graph.from_sparse(torch.tensor([[0.0, 2.0], [0.0, 0.0]]).to_sparse())
        >>> graph.edge_index.tolist(), graph.edge_weight.tolist()
        ([[1], [0]], [2.0])
        """
        edge_index, values = matrix_entries(matrix)
        rows, columns = matrix.shape
        if self_loops and rows != columns:
            raise ValueError(f"self_loops needs a square matrix, got shape {(rows, columns)}")
        try:
            if rows == columns:
                return cls(edge_index, rows, values, self_loops, normalize)
            return cls.bipartite(edge_index, columns, rows, values, normalize)
        except IndexError:
            raise IndexError(f"matrix has an index outside its shape {(rows, columns)}") from None

    @classmethod
    def by_conventions(
        cls, edge_index: Tensor, conventions: Conventions, num_nodes: int, num_targets: int | None = None
    ) -> Graph:
        """For this package's own use: edges without weights, in any conventions and with any targets."""
        edge_index, graph = plain_edge_index(edge_index), cls.__new__(cls)
        check_count("num_nodes", num_nodes)
        counts = int(num_nodes), int(num_nodes if num_targets is None else num_targets)
        graph.is_bipartite = counts[1] > counts[0]
        try:
            return graph._prepare(conventions.oriented(edge_index), conventions, *counts, None)
        except IndexError:  # This check names the row in which the caller has the wrong number.
            check_range(edge_index, *conventions.in_row_order(*counts))
            raise

    @classmethod
    def of_structure(cls, structure: Structure) -> Graph:
        """Edges of weight 1 that this package has already checked and sorted."""
        graph = cls.__new__(cls)
        graph._structure = structure
        return graph

    def _prepare(
        self,
        edge_index: Tensor,
        conventions: Conventions,
        sources: int,
        targets: int,
        edge_weight: Tensor | None,
        degrees: Tensor | None = None,
    ) -> Graph:
        """Sort and weigh oriented edges, for every constructor. Added loops weigh 1."""
        if edge_weight is not None:
            check_vector("edge_weight", edge_weight, edge_index.shape[1], edge_index.device, "edge")
        self.self_loops, self.normalize = conventions.self_loops, conventions.normalize
        with ordinary_tensors():
            self._structure = Structure.of_edges(edge_index, conventions, sources, targets, self.is_bipartite)
            is_trained = edge_weight is not None and _is_followed(edge_weight)
            if edge_weight is not None and self.self_loops:
                self._positions = torch.cat([non_loops(edge_index), last_loops(edge_index, targets)])
            weights = None if edge_weight is None else self._aligned_weights(edge_weight.detach())
            if is_trained:
                self._weights = edge_weight
            elif weights is not None:
                self._weights, self._positions = weights.to(accumulator_dtype(weights.dtype), copy=True), None
                self._owns_weights = True
            if self.normalize:
                scales = self._normalizing_scales(weights, degrees, "the degrees from edge_weight")
                self._normalize_late = is_trained and degrees is None
                self._target_scale, self._source_scale = (None, None) if self._normalize_late else scales
            self._share_between_streams()
        return self

    def _aligned_weights(self, weights: Tensor) -> Tensor:
        """The given weights in the order of `edge_index`. A new loop has position -1, and so weighs 1."""
        positions = self._positions
        return weights if positions is None else torch.cat([weights, weights.new_ones(1)])[positions]

    def _normalizing_scales(
        self, weights: Tensor | None, degrees: Tensor | None = None, name: str | None = None
    ) -> tuple[Tensor, Tensor]:
        """The targets' and the sources' scales. With a `name` for the error, negative degrees are refused."""
        conventions = Conventions(self.self_loops, self.normalize)
        incoming, outgoing = self._structure.incoming, self._structure.outgoing
        name = None if weights is None else name  # Counts cannot be negative.
        if self.is_bipartite:
            of_sources = _degrees(outgoing, weights if self.normalize is True else None)
            of_targets = _degrees(incoming, weights)
            return conventions.scales(inverse_roots(of_targets, name), inverse_roots(of_sources, name))
        if degrees is not None:
            roots = inverse_roots(degrees.detach(), "degrees")
        elif weights is None and self._structure.degree_scale is not None:
            roots = self._structure.degree_scale
        else:  # Nodes that are not targets have at most their own loop.
            others = 0, incoming.columns - incoming.rows
            roots = inverse_roots(pad(_degrees(incoming, weights), others, value=self.self_loops), name)
        return conventions.scales(
            roots if incoming.rows == incoming.columns else roots[: incoming.rows], roots
        )

    def _tensors(self) -> list[Tensor]:
        """All that the graph refers to, trainable weights included."""
        optional = (
            self._weights,
            self._target_scale,
            self._source_scale,
            self._positions,
            *self._listed_weights,
        )
        return [*self._structure.tensors(), *(tensor for tensor in optional if tensor is not None)]

    def _share_between_streams(self) -> None:
        if self._structure.incoming.offsets.is_cuda:
            share_between_streams(tensor for tensor in self._tensors() if not _is_followed(tensor))

    def _with_final(self, weights: Tensor | None) -> Graph:
        graph = Graph.of_structure(self._structure)
        graph._weights, graph.self_loops, graph.is_bipartite = weights, self.self_loops, self.is_bipartite
        return graph

    def with_weights(self, edge_weight: Tensor) -> Graph:
        """The same edges at no cost, with final and trainable weights that are aligned with `edge_index`."""
        check_vector("edge_weight", edge_weight, self.num_edges, self.device, "edge of graph.edge_index")
        return self._with_final(edge_weight)

    def without_weights(self) -> Graph:
        """The same edges at no cost, each of weight 1."""
        return self._with_final(None)

    def with_scales(self, target_scale: Tensor, source_scale: Tensor) -> Graph:
        """The same edges, with j→i weighing target_scale[i] · source_scale[j]. The scales are constants."""
        for name, scale, count in (
            ("target_scale", target_scale, self.num_targets),
            ("source_scale", source_scale, self.num_nodes),
        ):
            check_vector(name, scale, count, self.device, "node")
            check_plain(name, scale)
            if scale.requires_grad:
                raise ValueError(f"{name} gets no gradient: detach it, or use with_weights")
        graph, dtype = self._with_final(None), scale_dtype(self.device)
        graph._target_scale = target_scale.to(dtype, copy=True).contiguous()
        graph._source_scale = source_scale.to(dtype, copy=True).contiguous()
        share_between_streams([graph._target_scale, graph._source_scale])
        return graph

    def to(self, device: Device, non_blocking: bool = False) -> Graph:
        """This graph on `device`. With `non_blocking`, the host does not wait for a copy to a GPU."""
        device = torch.empty(0, device=device).device  # "cuda" becomes the current GPU
        if device == self.device:
            return self
        graph = Graph.__new__(Graph)
        vars(graph).update(self.__getstate__())
        with ordinary_tensors():
            graph._structure = self._structure.to(device, non_blocking)
            for name in ("_weights", "_positions", "_target_scale", "_source_scale"):
                tensor = getattr(self, name)
                if tensor is not None and not _is_followed(tensor):  # Trained weights move on each call.
                    is_cast = name.endswith("scale") and tensor.dtype is not scale_dtype(device)
                    tensor = tensor.to(device, scale_dtype(device)) if is_cast else tensor
                    setattr(graph, name, move(tensor, device, non_blocking))
            graph._share_between_streams()
        return graph

    def tune(self, channels: int, dtype: torch.dtype = torch.float32) -> Graph:
        """Choose the order in which rows are visited for features of this width, and return the graph.

        It changes no result. Outside `torch.compile` and CUDA graphs the ops do it by themselves, once they
        have spent as long on the graph as the choice will take, and at the latest on the eighth call.
        """
        check_count("channels", channels, 1)
        self._structure.tune(channels * dtype.itemsize)
        return self

    def note_use(self, row_bytes: int) -> None:
        """Count a gather of rows of this size towards tuning."""
        self._structure.note_use(row_bytes)

    def pattern(self) -> Layout:
        """The edges alone, as the kernels read them."""
        return Layout(self._structure.incoming, self._structure.outgoing)

    def layout(self) -> Layout:
        """The edges and the scales."""
        return Layout(self.incoming, self.outgoing, self._target_scale, self._source_scale)

    def operands(self, x: Tensor, heads: int = 1, is_plain: bool = False) -> tuple[Layout, Tensor | None]:
        """The layout and the weights that an op takes in order to gather `x`.

        `is_plain` says that the op is `spmm` on the CPU's kernels, which can take listed scales.
        """
        structure, weights, scale = self._structure, self._weights, self._source_scale
        if is_eager := type(x) in PLAIN_TYPES and not torch.compiler.is_compiling():
            structure.note_use(x.shape[-1] * heads * x.itemsize)
        layout = Layout(structure.incoming, structure.outgoing, self._target_scale, scale)
        if weights is None:
            if is_plain and is_eager and scale is not None and x.dtype is not torch.float64:
                is_small = structure.incoming.edges <= _MOST_EDGES_TO_LIST_SCALES
                return self._listed(layout) if is_small and scale.is_cpu else layout, None
            return layout, None
        dtype = accumulator_dtype(x.dtype)
        # The kernels give a gradient only to final weights.
        is_late = self._normalize_late or self._positions is not None
        if is_late or (scale is not None and weights.requires_grad):
            return self.pattern(), self.weights(dtype)
        if is_eager and self._owns_weights and weights.dtype is dtype:
            return self._listed(layout), weights
        return layout, weights.to(self.device, dtype)

    def _listed(self, layout: Layout) -> Layout:
        """The layout with its weights, or else its scales, in list order. A new graph has none yet."""
        if not self._listed_weights:
            self._uses_of_weights += 1
            if self._uses_of_weights <= _USES_BEFORE_LISTING_WEIGHTS:
                return layout
            if count_dispatch_modes() or in_transform() or is_capturing(self.device):
                return layout
            with ordinary_tensors():
                self._listed_weights = _in_list_order(layout, self._weights)
        listed = tuple.__new__(ListedLayout, layout)
        listed.weights, listed.listed_weights = self._weights, self._listed_weights
        return listed

    def weights(self, dtype: torch.dtype) -> Tensor:
        """The final weight of each edge of `edge_index`, in `dtype`."""
        if self._weights is None:
            return self.layout().list_weighted_edges(dtype)[1]
        weights = self._aligned_weights(self._weights.to(self.device))
        if self._normalize_late:
            sources, targets = self.edge_index
            target_scale, source_scale = self._normalizing_scales(weights)
            weights = weights * (target_scale[targets] * source_scale[sources])
        elif self._source_scale is not None:
            weights = weights * self.layout().list_weighted_edges(self._source_scale.dtype)[1]
        return weights.to(dtype, copy=self._owns_weights and weights is self._weights)

    @property
    def edge_weight(self) -> Tensor:
        """The final weights in float32, or in float64 if they were given so. Made on demand."""
        given = self._weights
        return self.weights(torch.float32 if given is None else accumulator_dtype(given.dtype))

    @property
    def edge_index(self) -> Tensor:
        """The edges in their given order and then any added loops, as int64. Made on demand."""
        if self.device.type == "cuda" and not torch.compiler.is_compiling():
            keep_for_current_stream(self.pattern(), None)
        return self._structure.incoming.list_edges()

    @property
    def incoming(self) -> Adjacency:
        """Row i lists the edges into i."""
        return self._structure.incoming

    @property
    def outgoing(self) -> Adjacency:
        """Row j lists the edges out of j."""
        return self._structure.outgoing

    @property
    def num_nodes(self) -> int:
        return self._structure.incoming.columns

    @property
    def num_targets(self) -> int:
        return self._structure.incoming.rows

    @property
    def num_edges(self) -> int:
        return self._structure.incoming.edges

    @property
    def device(self) -> torch.device:
        return self._structure.incoming.offsets.device

    @property
    def is_symmetric(self) -> bool:
        """Whether every edge has a reverse. Weights play no part."""
        return self._structure.is_symmetric

    @property
    def has_duplicates(self) -> bool:
        return self._structure.has_duplicates

    @property
    def has_given_weights(self) -> bool:
        """Whether it was given a weight for each edge."""
        return self._weights is not None

    @property
    def has_final_weights(self) -> bool:
        """Whether its weights were given as they are used, as by `with_weights` and `with_scales`."""
        return not self.normalize and (self._weights is not None or self._source_scale is not None)

    @property
    def nbytes(self) -> int:
        tensors = [*self._tensors(), self._structure.degree_scale]
        return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors if tensor is not None}.values())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_uses_of_weights": 0, "_listed_weights": ()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._share_between_streams()

    def __repr__(self) -> str:
        kind, nodes = ("Graph.bipartite", "num_sources") if self.is_bipartite else ("Graph", "num_nodes")
        is_square = self.num_targets == self.num_nodes and not self.is_bipartite
        targets = "" if is_square else f", num_targets={self.num_targets}"
        return (
            f"{kind}({nodes}={self.num_nodes}{targets}, num_edges={self.num_edges}, device='{self.device}')"
        )


def plain_edge_index(edge_index: Tensor) -> Tensor:
    """Check an edge list, and take it out of PyG's `EdgeIndex` or a `torch.func` wrapper."""
    if isinstance(edge_index, Tensor) and edge_index.layout is not torch.strided:
        raise TypeError(
            "edge_index must be a dense tensor: for a sparse matrix, use Graph.from_sparse(matrix)"
        )
    edge_index = checked_edge_index(edge_index)
    if type(edge_index) is not Tensor and hasattr(edge_index, "as_tensor"):
        edge_index = edge_index.as_tensor()
    edge_index = torch.func.debug_unwrap(edge_index)
    if edge_index.dim() != 2:
        raise ValueError("edge_index cannot be batched by vmap: join the graphs into one, or loop over them")
    # The sorter writes by address, and under a fake mode new tensors have none.
    if count_dispatch_modes() and type(torch.empty(0)) is not Tensor:
        raise TypeError(
            "edge_index cannot be read by torch.export or a fake mode: prepare the Graph beforehand"
        )
    check_plain("edge_index", edge_index)
    return edge_index


def _in_list_order(layout: Layout, weights: Tensor | None) -> tuple[Tensor, ...]:
    """For each direction the weight of each edge in its lists, or else the scale of each edge's column."""
    incoming, outgoing, target_scale, source_scale = layout
    if weights is None:
        assert target_scale is not None and source_scale is not None
        forward = source_scale.float().index_select(0, incoming.neighbors)
        if target_scale is source_scale and incoming.neighbors is outgoing.neighbors:
            return forward, forward
        return forward, target_scale.float().index_select(0, outgoing.neighbors)
    if weights.is_cuda:
        keep_for_current_stream(layout, weights)
        keep_for_current_stream(layout.transposed(), None)
    copies = weights.index_select(0, incoming.edge_ids), weights.index_select(0, outgoing.edge_ids)
    share_between_streams(copies)
    return copies


def _degrees(side: Adjacency, weights: Tensor | None) -> Tensor:
    if weights is None:
        return side.offsets.diff()
    return weighted_degrees(side.list_edges()[1], weights, side.rows)


def _is_followed(weights: Tensor) -> bool:
    """Whether autograd or a transform must see everything that is done with `weights`."""
    return (
        weights.requires_grad
        or torch.func.debug_unwrap(weights) is not weights
        or forward_ad.unpack_dual(weights).tangent is not None
    )

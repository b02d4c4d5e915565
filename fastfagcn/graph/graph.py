"""The prepared graph that all ops take."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastfagcn._compat import count_dispatch_modes
from fastfagcn.checks import (
    PLAIN_TYPES,
    accumulator_dtype,
    check_count,
    check_plain,
    check_vector,
    checked_edge_index,
    scale_dtype,
)
from fastfagcn.graph.movable import Device, Movable
from fastfagcn.graph.structure import Structure, ordinary_tensors
from fastfagcn.graph.undirected import merge_directions
from fastfagcn.graph.weighting import inverse_sqrt, positions_with_loops, weighted_degrees
from fastfagcn.kernels.layout import Adjacency, Layout
from fastfagcn.kernels.streams import share_between_streams


class Graph(Movable):
    """A graph prepared once for the kernels, in PyG's conventions. It owns its data.

    The edge j→i is the column (j, i) of `edge_index`. Duplicate edges count separately.

    Args:
        edge_index: integers, shape (2, E).
        num_nodes: the number of nodes, n.
        edge_weight: shape (E,); 1 by default. A tensor that requires a gradient is kept, not copied, and is
            read and normalised anew on every call.
        self_loops: replace any given loops by one for each target, placed after the other edges.
        normalize: divide the weight of j→i by √(d_i d_j), with d the weighted in-degree. Degree 0 gives 0.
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
    self_loops = False
    normalize = False
    is_simple_undirected = False

    def __init__(
        self,
        edge_index: Tensor,
        num_nodes: int,
        edge_weight: Tensor | None = None,
        self_loops: bool = True,
        normalize: bool = True,
        *,
        num_targets: int | None = None,
        degrees: Tensor | None = None,
    ) -> None:
        edge_index = plain_edge_index(edge_index)
        check_count("num_nodes", num_nodes)
        num_targets = num_nodes if num_targets is None else num_targets
        check_count("num_targets", num_targets)
        if num_targets > num_nodes:
            raise ValueError(f"num_targets must be at most num_nodes ({num_nodes}), got {num_targets}")
        if edge_weight is not None:
            check_vector("edge_weight", edge_weight, edge_index.shape[1], edge_index.device, "edge")
        if degrees is not None:
            if not normalize:
                raise ValueError("degrees has no effect with normalize=False")
            check_vector("degrees", degrees, num_nodes, edge_index.device, "node")
            check_plain("degrees", degrees)
        self.self_loops, self.normalize = bool(self_loops), bool(normalize)
        with ordinary_tensors():
            self._structure = Structure.from_edges(
                edge_index,
                int(num_nodes),
                int(num_targets),
                drop_loops=self.self_loops,
                add_loops=self.self_loops,
            )
            if edge_weight is not None:
                self._take_weights(edge_index, edge_weight)
            if normalize:
                self._set_scales(degrees)
            self._share_between_streams()

    @classmethod
    def undirected(cls, edge_index: Tensor, num_nodes: int) -> Graph:
        """The FAGCN authors' conventions: each edge in both directions and once, no loops, normalised."""
        edge_index = plain_edge_index(edge_index)
        check_count("num_nodes", num_nodes)
        num_nodes = int(num_nodes)
        with ordinary_tensors():
            structure = Structure.from_edges(
                edge_index, num_nodes, num_nodes, drop_loops=True, for_many_calls=True
            )
            if structure.has_duplicates or not structure.is_symmetric:
                edge_index = merge_directions(structure)
                del structure  # before the next one is allocated
                structure = Structure.from_edges(edge_index, num_nodes, num_nodes, for_many_calls=True)
            graph = cls.of_structure(structure)
            graph.normalize = graph.is_simple_undirected = True
            graph._set_scales(None)
            graph._share_between_streams()
        return graph

    @classmethod
    def from_entries(cls, edge_index: Tensor, values: Tensor, shape: tuple[int, int]) -> Graph:
        """Any matrix, for `spmm`: values[e] is in row edge_index[1, e], column edge_index[0, e]."""
        edge_index = plain_edge_index(edge_index)
        check_vector("values", values, edge_index.shape[1], edge_index.device, "entry")
        rows, columns = shape
        with ordinary_tensors():
            graph = cls.of_structure(Structure.from_edges(edge_index, columns, rows, for_many_calls=True))
            graph._take_weights(edge_index, values)
            graph._share_between_streams()
        return graph

    @classmethod
    def of_structure(cls, structure: Structure) -> Graph:
        """Edges of weight 1 that this package has already checked and sorted."""
        graph = cls.__new__(cls)
        graph._structure = structure
        return graph

    def _take_weights(self, edge_index: Tensor, edge_weight: Tensor) -> None:
        self._weights = edge_weight
        if self.self_loops:
            self._positions = positions_with_loops(edge_index, self.num_targets)
        if not _is_followed(edge_weight):
            self._weights = self._aligned_weights(edge_weight).to(
                accumulator_dtype(edge_weight.dtype), copy=True
            )
            self._positions = None

    def _aligned_weights(self, weights: Tensor) -> Tensor:
        return (
            weights if self._positions is None else torch.cat([weights, weights.new_ones(1)])[self._positions]
        )

    def _weighted_degrees(self, edge_index: Tensor, weights: Tensor) -> Tensor:
        return weighted_degrees(edge_index, weights, self.num_nodes, float(self.self_loops), self.num_targets)

    def _set_scales(self, degrees: Tensor | None) -> None:
        dtype, weights = scale_dtype(self.device), self._weights
        if degrees is not None:
            scale = inverse_sqrt(_checked_degrees("degrees", degrees.detach().to(dtype)))
        elif weights is not None:
            counted = self._weighted_degrees(self.edge_index, self._aligned_weights(weights.detach()))
            if torch.func.debug_unwrap(counted).dim() == 1:  # under vmap, values cannot be tested
                _checked_degrees("the in-degrees from edge_weight", counted)
            if _is_followed(weights):
                self._normalize_late = True
                return
            scale = inverse_sqrt(counted)
        else:
            assert self._structure.degree_scale is not None
            scale = self._structure.degree_scale
        self._source_scale = scale
        self._target_scale = scale[: self.num_targets] if self.num_targets < self.num_nodes else scale

    def _tensors(self) -> list[Tensor]:
        """All that the graph refers to, trainable weights included."""
        optional = self._weights, self._target_scale, self._source_scale, self._positions
        return [*self._structure.tensors(), *(tensor for tensor in optional if tensor is not None)]

    def _share_between_streams(self) -> None:
        if self.device.type == "cuda":
            share_between_streams(tensor for tensor in self._tensors() if not _is_followed(tensor))

    def _with_final(self, weights: Tensor) -> Graph:
        graph = Graph.of_structure(self._structure)
        graph._weights, graph.self_loops = weights, self.self_loops
        return graph

    def with_weights(self, edge_weight: Tensor) -> Graph:
        """The same edges at no cost, with final and trainable weights that are aligned with `edge_index`."""
        check_vector("edge_weight", edge_weight, self.num_edges, self.device, "edge of graph.edge_index")
        return self._with_final(edge_weight)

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
        graph, dtype = Graph.of_structure(self._structure), scale_dtype(self.device)
        graph.self_loops = self.self_loops
        graph._target_scale = target_scale.to(dtype, copy=True).contiguous()
        graph._source_scale = source_scale.to(dtype, copy=True).contiguous()
        share_between_streams([graph._target_scale, graph._source_scale])
        return graph

    def to(self, device: Device, non_blocking: bool = False) -> Graph:
        """This graph on `device`. The copy is always waited for, since it is scheduled anew."""
        device = torch.empty(0, device=device).device  # "cuda" becomes the current GPU
        if device == self.device:
            return self
        graph = Graph.__new__(Graph)
        vars(graph).update(vars(self))
        with ordinary_tensors():
            graph._structure = self._structure.to(device)
            if self._target_scale is not None and self._source_scale is not None:
                graph._target_scale = self._target_scale.to(device, scale_dtype(device))
                graph._source_scale = self._source_scale.to(device, scale_dtype(device))
            graph._positions = None if self._positions is None else self._positions.to(device)
            if self._weights is not None and not _is_followed(self._weights):  # Others move on each call.
                graph._weights = self._weights.to(device)
            graph._share_between_streams()
        return graph

    def tune(self, channels: int, dtype: torch.dtype = torch.float32) -> Graph:
        """Choose the order in which rows are visited for features of this width, and return the graph.

        Outside `torch.compile` and CUDA graphs, the eighth call does this by itself. It changes no result.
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
        return Layout(
            self._structure.incoming, self._structure.outgoing, self._target_scale, self._source_scale
        )

    def operands(self, x: Tensor) -> tuple[Layout, Tensor | None]:
        """The layout and the weights that an op takes in order to gather `x`."""
        if type(x) in PLAIN_TYPES and not torch.compiler.is_compiling():
            self._structure.note_use(x.shape[-1] * x.itemsize)
        weights = self._weights
        if weights is None:
            return self.layout(), None
        dtype, has_scales = accumulator_dtype(x.dtype), self._source_scale is not None
        # The kernels give a gradient only to final weights.
        if (has_scales and weights.requires_grad) or self._normalize_late or self._positions is not None:
            return self.pattern(), self.weights(dtype)
        return self.layout(), weights.to(self.device, dtype)

    def weights(self, dtype: torch.dtype) -> Tensor:
        """The final weight of each edge of `edge_index`, in `dtype`."""
        if self._weights is None:
            return self.layout().list_weighted_edges(dtype)[1]
        weights = self._aligned_weights(self._weights.to(self.device))
        if self._normalize_late:
            sources, targets = edge_index = self.edge_index
            scale = inverse_sqrt(self._weighted_degrees(edge_index, weights))
            weights = weights * (scale[targets] * scale[sources])
        elif self._source_scale is not None:
            weights = weights * self.layout().list_weighted_edges(self._source_scale.dtype)[1]
        return weights.to(dtype)

    @property
    def edge_weight(self) -> Tensor:
        """The final weights in float32, or in float64 if they were given so. Made on demand."""
        return self.weights(
            torch.float32 if self._weights is None else accumulator_dtype(self._weights.dtype)
        )

    @property
    def edge_index(self) -> Tensor:
        """The edges in their given order and then any added loops, as int64. Made on demand."""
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
    def has_final_weights(self) -> bool:
        """Whether its weights were given as they are used, as by `with_weights` and `with_scales`."""
        return not self.normalize and (self._weights is not None or self._source_scale is not None)

    @property
    def nbytes(self) -> int:
        tensors = [*self._tensors(), self._structure.degree_scale]
        return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors if tensor is not None}.values())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._share_between_streams()

    def __repr__(self) -> str:
        targets = f", num_targets={self.num_targets}" if self.num_targets != self.num_nodes else ""
        return (
            f"Graph(num_nodes={self.num_nodes}{targets}, num_edges={self.num_edges}, device='{self.device}')"
        )


def plain_edge_index(edge_index: Tensor) -> Tensor:
    """Check an edge list, and take it out of PyG's `EdgeIndex` or a `torch.func` wrapper."""
    edge_index = checked_edge_index(edge_index)
    if hasattr(edge_index, "as_tensor"):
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


def _is_followed(weights: Tensor) -> bool:
    """Whether autograd or a transform must see everything that is done with `weights`."""
    return (
        weights.requires_grad
        or torch.func.debug_unwrap(weights) is not weights
        or forward_ad.unpack_dual(weights).tangent is not None
    )


def _checked_degrees(name: str, degrees: Tensor) -> Tensor:
    if (degrees < 0).any():
        node = int((degrees < 0).nonzero()[0])
        raise ValueError(f"{name} must not be negative, but node {node} has {degrees[node].item():g}")
    return degrees

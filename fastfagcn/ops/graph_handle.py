"""How a compiled or exported program takes a raw `edge_index`.

A prepared graph has data-dependent sizes, so it cannot pass through a traced program. A handle passes
instead: a CPU tensor of one number, whose memory keeps the graph alive. The backward pass keeps the handle,
and so sees the graph of the forward pass whatever has happened to `edge_index` or the cache since.
"""

import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastfagcn.checks import accumulator_dtype
from fastfagcn.graph.cache import CacheEntry, find_edge_index
from fastfagcn.graph.conventions import DIRECTIONS, Conventions
from fastfagcn.graph.graph import Graph
from fastfagcn.kernels.layout import Layout
from fastfagcn.kernels.sort_edges import check_range

# A replayed CUDA graph would skip the look-up, and go on using the first edges that it saw.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_entries: dict[int, weakref.ref[CacheEntry]] = {}  # by serial number


class Handle(NamedTuple):
    """Stands for a `Layout`, and tells as much of it as is known while tracing."""

    key: Tensor
    scaled: bool  # whether the graph's own scales apply
    num_nodes: int
    num_targets: int
    num_edges: int  # negative while it depends on the data
    device: torch.device

    def list_weighted_edges(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return _list_edges(self.key, self.scaled, self.num_edges, dtype, self.device)


AnyLayout = Layout | Handle


class TracedGraph(Graph):
    """The graph of an `edge_index` that has no values yet. It is prepared or found as the program runs.

    The arguments are those of `find_edge_index`. A caller that has counted the edges that remain after
    replacing loops passes `num_edges`, since the tracer cannot tell that two such counts are equal.
    """

    def __init__(
        self,
        edge_index: Tensor,
        conventions: Conventions,
        num_nodes: int,
        num_targets: int | None,
        num_edges: int,
    ) -> None:
        self.self_loops, self.normalize = conventions.self_loops, conventions.normalize
        self._given, self._conventions = edge_index, conventions
        self._num_nodes, self._num_targets = num_nodes, num_targets
        self._key: Tensor | None = None
        self._drops_loops = self.self_loops and not conventions.keeps_given_loops
        self._num_edges = (
            num_edges if self._drops_loops else edge_index.shape[1] + (num_nodes if self.self_loops else 0)
        )

    def _handle(self, row_bytes: int = 0) -> Handle:
        nodes = self._num_nodes
        if self._key is None:
            options = self._drops_loops, bool(self.normalize), self._conventions.is_reversed
            keeps_loops = self.self_loops and not self._drops_loops
            self._key = _find_graph(self._given, nodes, *options, row_bytes, self._num_targets, keeps_loops)
        return Handle(self._key, self._weights is None, nodes, self.num_targets, self._num_edges, self.device)

    def operands(self, x: Tensor, heads: int = 1, is_plain: bool = False) -> tuple[Any, Tensor | None]:
        weights = None if self._weights is None else self._weights.to(accumulator_dtype(x.dtype))
        return self._handle(x.shape[-1] * heads * x.element_size()), weights

    def pattern(self) -> Any:
        key = self._handle().key
        return Handle(key, False, self._num_nodes, self.num_targets, self.num_edges, self.device)

    def _with_final(self, weights: Tensor | None) -> Graph:
        graph = TracedGraph(
            self._given, self._conventions, self._num_nodes, self._num_targets, self._num_edges
        )
        graph._key, graph._num_edges, graph._weights = self._key, self._num_edges, weights
        return graph

    def _list(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        edge_index, weights = self._handle().list_weighted_edges(dtype)
        # From here on, the tracer knows every per-edge tensor to have this one size.
        self._num_edges = edge_index.shape[1]
        return edge_index, weights

    def weights(self, dtype: torch.dtype) -> Tensor:
        return self._list(dtype)[1] if self._weights is None else self._weights.to(dtype)

    @property
    def edge_index(self) -> Tensor:
        return self._list(torch.float32)[0]

    @property
    def num_nodes(self) -> int:
        return self._num_nodes

    @property
    def num_targets(self) -> int:
        return self._num_nodes if self._num_targets is None else self._num_targets

    @property
    def num_edges(self) -> int:
        return self.edge_index.shape[1] if self._num_edges < 0 else self._num_edges

    @property
    def device(self) -> torch.device:
        return self._given.device


def find_graph(
    edge_index: Tensor,
    num_nodes: int,
    self_loops: bool,
    normalize: bool,
    reverse: bool,
    row_bytes: int,
    num_targets: int | None = None,
    extra_loops: bool = False,
) -> Tensor:
    # An op cannot take a record, and saved programs call this one with these arguments.
    conventions = Conventions(self_loops or extra_loops, normalize, DIRECTIONS[reverse], 1.0, extra_loops)
    entry = find_edge_index(edge_index, conventions, num_nodes, num_targets)
    entry.graph.note_use(row_bytes)
    # The callback is not a Python function, in which a Ctrl-C could arrive and be discarded.
    _entries[entry.serial] = weakref.ref(entry, partial(_entries.pop, entry.serial))
    key = torch.tensor([entry.serial], device="cpu")
    key.untyped_storage().keeps_alive = entry  # type: ignore[attr-defined]
    return key


_find_graph = torch.library.custom_op("fastfagcn::find_graph", find_graph, mutates_args=(), tags=_TAGS)


@_find_graph.register_fake
def _(edge_index: Tensor, *_: Any) -> Tensor:
    return edge_index.new_empty(1, dtype=torch.int64, device="cpu")


@torch.library.custom_op("fastfagcn::checked_edges", mutates_args=(), tags=_TAGS)
def checked_edges(edge_index: Tensor, first_count: int, second_count: int) -> Tensor:
    """An int64 copy whose rows are below these counts. Compiled code may abort on an index out of range."""
    check_range(edge_index, first_count, second_count)
    return edge_index.to(torch.int64, memory_format=torch.contiguous_format, copy=True)


@checked_edges.register_fake
def _(edge_index: Tensor, *_: Any) -> Tensor:
    return edge_index.new_empty(edge_index.shape, dtype=torch.int64)


def layout_of(key: Tensor, scaled: bool) -> Layout:
    reference = _entries.get(int(key))
    if reference is None or (entry := reference()) is None:
        raise RuntimeError(
            "the graph of this forward pass has been freed, because a saved-tensor hook copied its handle: "
            "pass a fastfagcn.Graph instead of edge_index, or raise fastfagcn.graph_cache.max_entries"
        )
    return entry.graph.layout() if scaled else entry.graph.pattern()


@torch.library.custom_op("fastfagcn::list_edges", mutates_args=(), tags=_TAGS)
def _list_edges(
    key: Tensor, scaled: bool, num_edges: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    return layout_of(key, scaled).list_weighted_edges(dtype)


@_list_edges.register_fake
def _(
    key: Tensor, scaled: bool, num_edges: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    count = torch.library.get_ctx().new_dynamic_size() if num_edges < 0 else num_edges
    return key.new_empty((2, count), device=device), key.new_empty(count, dtype=dtype, device=device)

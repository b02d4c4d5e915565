"""The graph that a layer with `cached=True` keeps, in the attribute where PyG's layer keeps its own."""

import copy
import warnings
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import SparseTensor

from fastfagcn._compat import CACHED_SPARSE_TENSOR, CACHED_TENSOR, count_writes, in_transform, is_exporting
from fastfagcn.graph.cache import same_contents
from fastfagcn.graph.structure import ordinary_tensors
from fastfagcn.kernels.streams import is_capturing
from fastfagcn.nn.pyg.conventions import Conventions
from fastfagcn.nn.pyg.edges import Edges, GraphEdges, IndexEdges
from fastfagcn.nn.pyg.reading import read_edges


def kept_or_offered(layer: MessagePassing, offered: Edges, x: Tensor) -> Edges:
    """The edges that this call uses, which are on x's device."""
    attribute = CACHED_SPARSE_TENSOR if isinstance(offered.argument, SparseTensor) else CACHED_TENSOR
    kept = getattr(layer, attribute)
    if kept is not None and (not layer.cached or offered.is_trained):
        setattr(layer, attribute, None)
    elif kept is not None and _is_cacheable(offered):
        if not isinstance(kept, KeptGraph):  # PyG's layer stored it, before `accelerate`
            kept = KeptGraph(_read_pyg_cache(kept, offered.conventions), x.dtype)
            if _can_store():
                setattr(layer, attribute, kept)
        return kept.reuse(offered, x)
    if offered.device != x.device:
        raise offered.device_error(x)
    return offered


def keep(layer: MessagePassing, edges: Edges, x: Tensor) -> None:
    """Keep the offered edges of a call that has succeeded, unless there are some already."""
    attribute = CACHED_SPARSE_TENSOR if isinstance(edges.argument, SparseTensor) else CACHED_TENSOR
    if getattr(layer, attribute) is None and _is_cacheable(edges) and not edges.is_trained and _can_store():
        setattr(layer, attribute, KeptGraph(edges, x.dtype))


def _is_cacheable(edges: Edges) -> bool:
    """PyG caches only what it normalises, and a `Graph` is prepared already."""
    return edges.conventions.normalize and not isinstance(edges, GraphEdges)


def _can_store() -> bool:
    """The tensors of a transform or an export must not outlive it."""
    return not (in_transform() or is_exporting())


def _read_pyg_cache(cache: Any, conventions: Conventions) -> Edges:
    """PyG stores final edges and weights: as a pair, or in a matrix."""
    graph, weights = (cache, None) if isinstance(cache, SparseTensor) else cache
    num_nodes = graph.size(0) if weights is None else conventions.num_nodes
    return read_edges(graph, weights, Conventions(num_nodes, reverse=conventions.reverse))


class _Sighting(NamedTuple):
    """An argument, and how often it had been written to."""

    reference: weakref.ref
    writes: int

    @classmethod
    def of(cls, argument: Any) -> "_Sighting":
        return cls(weakref.ref(argument), count_writes(argument) if isinstance(argument, Tensor) else 0)

    def is_same(self, other: "_Sighting") -> bool:
        return self.reference() is other.reference() and self.writes == other.writes


class KeptGraph:
    """Owns its data, follows the features to other devices, and warns if it is offered another graph."""

    _last_offer: tuple[_Sighting, ...] = ()

    def __init__(self, edges: Edges, dtype: torch.dtype) -> None:
        if edges.graph is None:  # prepared edges already hold the graph cache's copies, which layers share
            edges.own_data(edges.device)
        self.edges, edges.argument = edges, None
        self.dtype = dtype  # of the latest features

    def reuse(self, offered: Edges, x: Tensor) -> Edges:
        """The kept edges, in place of the offered ones."""
        edges = self.edges
        if edges.device != x.device:
            edges = copy.copy(edges)  # replicas of a layer on several GPUs share this object
            edges.own_data(x.device)
        if (edges is not self.edges or x.dtype is not self.dtype) and _can_store():
            self.edges, self.dtype = edges, x.dtype
        if not (torch.compiler.is_compiling() or in_transform()) and self._is_other_graph(offered, x.device):
            warnings.warn(
                "a layer with cached=True was given another graph, and goes on using its first: "
                "use cached=False for graphs that change",
                stacklevel=7,
            )
        num_nodes, reverse = offered.conventions.num_nodes, edges.conventions.reverse
        if num_nodes == edges.conventions.num_nodes:
            return edges
        index, weights = edges.explicit(torch.float64)  # further nodes get no edges, as in PyG
        return IndexEdges(
            index.flip(0) if reverse else index, weights, Conventions(num_nodes, reverse=reverse)
        )

    def as_pyg_cache(self) -> Any:
        """What PyG's layer would hold for this graph."""
        index, weights = self.edges.explicit(torch.float64)
        weights = weights.to(self.dtype)
        graph = self.edges.in_given_form(index, weights)
        if isinstance(graph, SparseTensor):
            return graph
        return graph, weights if isinstance(self.edges, IndexEdges) else None

    def _is_other_graph(self, offered: Edges, device: torch.device) -> bool:
        """Contents are compared once for each new or edited argument, so that a training loop never waits."""
        if offered.conventions.num_nodes != self.edges.conventions.num_nodes:
            return True
        has_own_weights = isinstance(offered, IndexEdges) and offered.weights is not None
        arguments = (offered.argument, offered.weights) if has_own_weights else (offered.argument,)
        offer, last = tuple(map(_Sighting.of, arguments)), self._last_offer
        if (len(offer) == len(last) and all(map(_Sighting.is_same, offer, last))) or is_capturing(device):
            return False
        self._last_offer = offer
        return not _same_graph(offered, self.edges)

    def __getstate__(self) -> dict[str, Any]:
        return {"edges": self.edges, "dtype": self.dtype}


def _same_graph(offered: Edges, kept: Edges) -> bool:
    first, second = offered.tensors(), kept.tensors()
    if len(first) == len(second) and all(map(same_contents, first, second)):
        return True
    # The same graph may come in another form, dtype or order, or on another device.
    is_rounded = kept.weights is not None and kept.weights.dtype in (torch.float16, torch.bfloat16)
    with ordinary_tensors():
        one, other = _as_matrix(offered), _as_matrix(kept)
        return torch.equal(one.indices(), other.indices()) and torch.allclose(
            one.values(), other.values(), rtol=0.03 if is_rounded else 1e-5
        )


def _as_matrix(edges: Edges) -> Tensor:
    index, weights = edges.explicit(torch.float32)
    size = (edges.conventions.num_nodes,) * 2
    return torch.sparse_coo_tensor(
        index.cpu(), weights.detach().cpu(), size, check_invariants=False
    ).coalesce()

"""The graph that a layer with `cached=True` keeps, in the attribute where PyG's layer keeps its own."""

import copy
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import SparseTensor

from fastfagcn._compat import CACHED_SPARSE_TENSOR, CACHED_TENSOR, count_writes, in_transform, is_exporting
from fastfagcn.graph.cache import same_contents
from fastfagcn.graph.conventions import Conventions
from fastfagcn.graph.structure import ordinary_tensors
from fastfagcn.kernels.streams import is_capturing
from fastfagcn.nn.pyg.edges import Edges, IndexEdges
from fastfagcn.nn.pyg.matrices import MatrixEdges


def edges_to_use(layer: MessagePassing, offered: Edges, x: Tensor) -> Edges:
    """The layer's kept edges, on x's device. If it has none, or must forget them, those offered."""
    attribute = CACHED_SPARSE_TENSOR if isinstance(offered.argument, SparseTensor) else CACHED_TENSOR
    cache = getattr(layer, attribute)
    if cache is None:
        return offered
    if not layer.cached or offered.is_trained:
        setattr(layer, attribute, None)
        return offered
    kept = getattr(cache, "kept_graph", cache) if isinstance(cache, SparseTensor) else cache
    if not isinstance(kept, KeptGraph):  # PyG's layer stored it before `accelerate`, or the user did
        kept = KeptGraph(_read_pyg_cache(cache, offered), x.dtype)
        _store(layer, attribute, kept)
    return kept.reuse(offered, x)


def keep(layer: MessagePassing, edges: Edges, x: Tensor) -> None:
    """Keep the edges of a call that has succeeded, unless their weights are being trained."""
    attribute = CACHED_SPARSE_TENSOR if isinstance(edges.argument, SparseTensor) else CACHED_TENSOR
    if not edges.is_trained and _can_store():
        _store(layer, attribute, KeptGraph(edges, x.dtype))


def _store(layer: MessagePassing, attribute: str, kept: "KeptGraph") -> None:
    cache: Any = kept
    if attribute == CACHED_SPARSE_TENSOR:  # Nothing can pass for a SparseTensor, so a real one carries it.
        cache = kept.as_pyg_cache()
        cache.kept_graph = kept
    if _can_store():
        setattr(layer, attribute, cache)


def _can_store() -> bool:
    """The tensors of a transform or an export must not outlive it."""
    return not (in_transform() or is_exporting())


def _read_pyg_cache(cache: Any, offered: Edges) -> Edges:
    """PyG stores final edges and weights: as a pair, or in a matrix."""
    graph, weights = (cache, None) if isinstance(cache, SparseTensor) else cache
    if weights is None:
        return MatrixEdges(graph, None, (Conventions(), graph.size(0), None))
    conventions = Conventions(direction=offered.conventions.direction)
    return IndexEdges(graph, weights, (conventions, offered.num_nodes, None))


class KeptGraph(Sequence):
    """Owns its data, follows the features to other devices, and warns if it is offered another graph.

    It reads as PyG's pair of final edges and weights. Those are made on demand, as the kernels need neither.
    """

    # The arguments that were last compared with it, and how often each had been written to by then.
    _compared: tuple[tuple[weakref.ref, int], ...] = ()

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
        if offered.num_nodes == edges.num_nodes:
            return edges
        index, weights = edges.explicit(torch.float64)  # further nodes get no edges, as in PyG
        return _read_pyg_cache((offered.conventions.oriented(index), weights), offered)

    def as_pyg_cache(self) -> Any:
        """What PyG's layer would hold for this graph."""
        index, weights = self.edges.explicit(torch.float64)
        weights = weights.to(self.dtype)
        graph = self.edges.in_given_form(index, weights)
        if isinstance(graph, SparseTensor):
            return graph
        return graph, weights if isinstance(self.edges, IndexEdges) else None

    def __getitem__(self, position: Any) -> Any:
        return self.as_pyg_cache()[position]

    def __len__(self) -> int:
        return 2

    def _is_other_graph(self, offered: Edges, device: torch.device) -> bool:
        """Contents are compared once for each new or edited argument, so that a training loop never waits."""
        if offered.num_nodes != self.edges.num_nodes:
            return True
        has_own_weights = isinstance(offered, IndexEdges) and offered.weights is not None
        arguments = (offered.argument, offered.weights) if has_own_weights else (offered.argument,)
        writes = [count_writes(given) if isinstance(given, Tensor) else 0 for given in arguments]
        before = [(id(reference()), count) for reference, count in self._compared]
        if before == list(zip(map(id, arguments), writes, strict=True)) or is_capturing(device):
            return False
        self._compared = tuple(zip(map(weakref.ref, arguments), writes, strict=True))
        return not _same_graph(offered, self.edges)

    def __getstate__(self) -> dict[str, Any]:
        return {"edges": self.edges, "dtype": self.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not isinstance(self.edges.conventions, Conventions):  # from version 0.2; see conventions.py
            self.edges.num_nodes, self.edges.conventions = self.edges.conventions


def _same_graph(offered: Edges, kept: Edges) -> bool:
    first, second = offered.tensors().values(), kept.tensors().values()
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
    entries = index.cpu(), weights.detach().cpu()
    return torch.sparse_coo_tensor(*entries, edges.counts, check_invariants=False).coalesce()

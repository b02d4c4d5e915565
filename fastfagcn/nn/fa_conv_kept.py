"""The graph that a layer with `cached=True` keeps from its first call."""

import copy
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor

from fastfagcn._compat import in_transform
from fastfagcn.graph.cache import same_contents
from fastfagcn.graph.structure import ordinary_tensors
from fastfagcn.kernels.streams import is_capturing
from fastfagcn.nn.fa_conv_edges import Edges, IndexEdges


def can_keep(edges: Edges) -> bool:
    """Trained values would go stale, and a transform's tensors must not outlive it."""
    # torch 2.11 claims to be exporting under torch.compile too. A strict export assigns nothing anyway.
    is_exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    return not (edges.tensors[0].requires_grad or in_transform() or is_exporting)


class KeptEdges:
    """Owns its data, follows the features to other devices, and warns if it is handed another graph."""

    _last_argument: weakref.ref | None = None
    _last_version = 0

    def __init__(self, edges: Edges) -> None:
        if edges.graph is None:  # once prepared, it holds the cache's copies, which all layers share
            edges.tensors = tuple(tensor.clone() for tensor in edges.tensors)
        edges.given = edges.weights = None
        self.edges = edges

    def reuse(self, offered: Edges, argument: Any, x: Tensor) -> Edges:
        """The kept graph, in place of the one that `argument` describes."""
        edges, device = self.edges, x.device
        if edges.tensors[-1].device != device:
            edges = copy.copy(edges)  # replicas of a layer on several GPUs share this object
            edges.tensors, edges.graph = tuple(tensor.to(device) for tensor in edges.tensors), None
            if not in_transform():
                self.edges = edges
        is_transformed = torch.compiler.is_compiling() or in_transform()
        if not is_transformed and self._is_other_graph(offered, argument, device):
            warnings.warn(
                "FAConv(cached=True) was given another graph, and goes on using its first: "
                "use cached=False for graphs that change",
                stacklevel=6,
            )
        if offered.num_nodes == edges.num_nodes:
            return edges
        index, weights = edges.explicit(torch.float64)  # further nodes get no edges, as in PyG
        reverse = isinstance(edges, IndexEdges) and edges.reverse
        return IndexEdges(
            index.flip(0) if reverse else index, weights.to(x.dtype), offered.num_nodes, False, False, reverse
        )

    def _is_other_graph(self, offered: Edges, argument: Any, device: torch.device) -> bool:
        """Contents are compared once for each new object or version, so that a training loop never waits."""
        kept = self.edges
        if offered.num_nodes != kept.num_nodes:
            return True
        version = argument._version if isinstance(argument, Tensor) and not argument.is_inference() else 0
        if (
            self._last_argument is not None
            and self._last_argument() is argument
            and self._last_version == version
        ):
            return False
        if is_capturing(device):
            return False
        self._last_argument, self._last_version = weakref.ref(argument), version
        return not _same_graph(offered, kept)

    def __getstate__(self) -> dict[str, Any]:
        return {"edges": self.edges}


def _same_graph(first: Edges, second: Edges) -> bool:
    if len(first.tensors) == len(second.tensors) and all(map(same_contents, first.tensors, second.tensors)):
        return True
    # The same graph may come in another form, dtype or order, or on another device.
    with ordinary_tensors():
        one, other = _as_matrix(first), _as_matrix(second)
        return torch.equal(one.indices(), other.indices()) and torch.allclose(one.values(), other.values())


def _as_matrix(edges: Edges) -> Tensor:
    index, weights = edges.explicit(torch.float32)
    size = (edges.num_nodes, edges.num_nodes)
    return torch.sparse_coo_tensor(
        index.cpu(), weights.detach().cpu(), size, check_invariants=False
    ).coalesce()

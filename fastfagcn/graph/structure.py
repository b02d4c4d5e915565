"""Which edges a graph has, in the form that kernels read. Graphs that differ only in weights share one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fastfagcn.graph.adjacency import Adjacency
from fastfagcn.graph.locality import community_order, is_local
from fastfagcn.graph.schedule import set_visiting_order, split_hubs
from fastfagcn.kernels.cache_use import cache_bytes
from fastfagcn.kernels.lifetime import is_capturing, publish
from fastfagcn.kernels.sort_edges import Csr, SortedEdges, sort_edges

MAX_SIZE = 2**31 - 2**10  # nodes or edges: indices are 32-bit, and kernels count a little past the end
_USES_BEFORE_TUNING = 8  # more than the layers of a model, so that a graph seen in one step never pays
_FEWEST_EDGES_TO_ORDER = 1 << 13


_NOTHING_TO_DO = nullcontext()


def ordinary_tensors() -> AbstractContextManager[Any]:
    """Make tensors that outlast the caller's inference mode or `torch.func` transform."""
    special = torch.is_inference_mode_enabled() or torch._C._are_functorch_transforms_active()
    return _outside_modes() if special else _NOTHING_TO_DO


@contextmanager
def _outside_modes() -> Iterator[None]:
    with torch._C._DisableFuncTorch(), torch.inference_mode(False):
        yield


class Structure:
    """Both directions of a `num_targets` × `num_sources` matrix pattern.

    One that is `lasting` is made for many calls, and so takes more trouble over its schedule.
    """

    def __init__(self, edges: SortedEdges, lasting: bool = False) -> None:
        self.is_symmetric, self.has_duplicates = edges.is_symmetric, edges.has_duplicates
        self.device, self.degree_scale = edges.incoming[0].device, edges.degree_scale
        self._longest_rows, self._lasting = (edges.longest_incoming, edges.longest_outgoing), lasting
        self._uses = 0
        self._sought_communities = False
        self._ordered = False
        self._set_directions(split_hubs(edges.incoming, edges.longest_incoming, lasting), edges.outgoing)

    @classmethod
    def from_edges(
        cls,
        edge_index: Tensor,
        sources: int,
        targets: int,
        drop_loops: bool,
        add_loops: bool,
        lasting: bool = False,
    ) -> Structure:
        if max(sources, targets) > MAX_SIZE:
            raise ValueError(
                f"num_nodes is {max(sources, targets):,}, but a Graph holds at most {MAX_SIZE:,} nodes"
            )
        if edge_index.shape[1] + targets * add_loops > MAX_SIZE:
            raise ValueError(
                f"edge_index has {edge_index.shape[1]:,} edges, "
                f"but a Graph holds at most {MAX_SIZE:,}, added loops included"
            )
        if is_capturing(edge_index.device):
            raise RuntimeError(
                "edge_index cannot be prepared during CUDA-graph capture: make the Graph before it"
            )
        return cls(sort_edges(edge_index, sources, targets, drop_loops, add_loops), lasting)

    def _set_directions(self, incoming: Adjacency, outgoing: Adjacency | Csr, local: bool = False) -> None:
        if self.is_symmetric:  # the same slots, which in the transpose hold the reverse edges
            outgoing = incoming._replace(edge_ids=outgoing[2])
        elif not isinstance(outgoing, Adjacency):
            outgoing = split_hubs(outgoing, self._longest_rows[1], self._lasting)
        self.incoming, self.outgoing = incoming, outgoing
        # Any visiting order is right with any sizes, so another thread may see one list before the other.
        self.arrays: list[Tensor] = [*incoming[:4], *outgoing[:4]]
        self.sizes: list[int] = [*incoming[4:], *outgoing[4:], int(local)]

    def to(self, device: torch.device) -> Structure:
        """A copy with the schedule that suits `device`."""
        moved = {id(array): array for array in (*self.incoming[:3], *self.outgoing[:3])}  # shared ones once
        moved = {key: array.to(device) for key, array in moved.items()}
        incoming, outgoing = (
            (moved[id(side.offsets)], moved[id(side.neighbors)], moved[id(side.edge_ids)])
            for side in (self.incoming, self.outgoing)
        )
        edges = SortedEdges(incoming, outgoing, *self._longest_rows, self.is_symmetric, self.has_duplicates)
        return Structure(edges, lasting=True)

    def note_use(self, row_bytes: int) -> None:
        self._uses += 1
        if self._uses % _USES_BEFORE_TUNING == 0:
            self.tune(row_bytes)

    def tune(self, row_bytes: int) -> None:
        """Set the visiting order for features of `row_bytes` a node, unless that has been done."""
        incoming, outgoing = self.incoming, self.outgoing
        device, nodes = incoming.offsets.device, outgoing.offsets.shape[0] - 1
        if self._sought_communities or incoming.neighbors.shape[0] < _FEWEST_EDGES_TO_ORDER:
            return
        seek = incoming.offsets.shape == outgoing.offsets.shape and nodes * row_bytes > cache_bytes(device)
        if (self._ordered and not seek) or is_capturing(device):
            return
        with ordinary_tensors():
            order = community_order(incoming) if seek else None
            # Only the GPU kernels and their schedule ask whether an order is local.
            local = order is not None or (device.type == "cuda" and is_local(incoming))
            incoming = set_visiting_order(incoming, order, local)
            outgoing = outgoing if self.is_symmetric else set_visiting_order(outgoing, order, local)
            publish([incoming.work, outgoing.work])
        self._set_directions(incoming, outgoing, local)
        self._ordered, self._sought_communities = True, seek

"""Which edges a graph has, in the form that kernels read. Graphs that differ only in weights share one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fastfagcn._compat import in_transform, outside_transforms
from fastfagcn.graph.conventions import Conventions
from fastfagcn.graph.locality import community_order, is_local, search_cost
from fastfagcn.graph.movable import move
from fastfagcn.graph.schedule import set_visiting_order, split_hubs
from fastfagcn.graph.undirected import merge_directions
from fastfagcn.kernels.cache_use import cache_bytes
from fastfagcn.kernels.layout import MAX_SIZE, Adjacency, Csr
from fastfagcn.kernels.sort_edges import SortedEdges, check_range, sort_edges
from fastfagcn.kernels.streams import is_capturing, share_between_streams

# This is more than a model has layers, so a graph that is seen in only one step seldom pays for a search.
_MOST_USES_BEFORE_TUNING = 8
_FEWEST_EDGES_TO_ORDER = 1 << 13
# An order pays by having a row fetched once for several edges, and costs a scattered pass over every node.
_FEWEST_EDGES_PER_NODE_TO_SEEK = 4
# While features are less than this many times its cache, a CPU loses more by visiting rows out of turn.
_CPU_CACHE_MULTIPLE = 1.5


def ordinary_tensors() -> AbstractContextManager[Any]:
    """Make tensors that outlast the caller's inference mode or `torch.func` transform."""
    return _outside_modes() if torch.is_inference_mode_enabled() or in_transform() else nullcontext()


@contextmanager
def _outside_modes() -> Iterator[None]:
    with outside_transforms(), torch.inference_mode(False):
        yield


class Structure:
    """Both directions of a `num_targets` × `num_sources` matrix pattern.

    One that is made `for_many_calls` takes more trouble over its schedule. The schedule suits `device`, which
    by default is that of the edges.
    """

    def __init__(
        self, edges: SortedEdges, for_many_calls: bool = False, device: torch.device | None = None
    ) -> None:
        self.is_symmetric, self.has_duplicates = edges.is_symmetric, edges.has_duplicates
        self.degree_scale = edges.degree_scale
        self._longest_rows = edges.longest_incoming, edges.longest_outgoing
        self._uses, self._is_tuned, self._sought_communities = 0, False, False
        sources = edges.outgoing.offsets.shape[0] - 1
        on_gpu = edges.incoming.offsets.is_cuda if device is None else device.type == "cuda"
        self.incoming = split_hubs(edges.incoming, sources, edges.longest_incoming, on_gpu, for_many_calls)
        if self.is_symmetric:  # The transpose has the same lists, but in each slot the reverse edge.
            self.outgoing = self.incoming._replace(edge_ids=edges.outgoing.edge_ids)
        else:
            self.outgoing = split_hubs(
                edges.outgoing, self.incoming.rows, edges.longest_outgoing, on_gpu, for_many_calls
            )

    @classmethod
    def of_edges(
        cls, edge_index: Tensor, conventions: Conventions, sources: int, targets: int, for_many_calls: bool
    ) -> Structure:
        """The final edges that `conventions` make of oriented ones."""
        if max(sources, targets) > MAX_SIZE:
            raise ValueError(
                f"num_nodes is {max(sources, targets):,}, but a Graph holds at most {MAX_SIZE:,} nodes"
            )
        if edge_index.shape[1] + targets * conventions.self_loops > MAX_SIZE:
            raise ValueError(
                f"edge_index has {edge_index.shape[1]:,} edges, "
                f"but a Graph holds at most {MAX_SIZE:,}, added loops included"
            )
        if is_capturing(edge_index.device):
            raise RuntimeError(
                "edge_index cannot be prepared during CUDA-graph capture: make the Graph before it"
            )
        adds_loops = conventions.self_loops
        if conventions.direction == "undirected":
            edges = sort_edges(edge_index, sources, targets, True, False)
            is_merged = edges.is_symmetric and not edges.has_duplicates
            if is_merged and not adds_loops:
                return cls(edges, for_many_calls=True)
            edge_index, for_many_calls = edge_index if is_merged else merge_directions(edges), True
            del edges  # before the next ones are allocated
        elif adds_loops and targets > sources:  # The sorter would add a loop for every target.
            check_range(edge_index, sources, targets)  # before a bad loop is dropped
            edge_index, adds_loops = conventions.with_loops(edge_index, sources), False
        drops_loops = adds_loops and not conventions.keeps_given_loops
        return cls(sort_edges(edge_index, sources, targets, drops_loops, adds_loops), for_many_calls)

    def tensors(self) -> list[Tensor]:
        return [*self.incoming[:4], *self.outgoing[:4]]  # the other fields are numbers

    def to(self, device: torch.device, non_blocking: bool = False) -> Structure:
        """A copy with the schedule that suits `device`."""
        # Scheduling reads the offsets on the host. It comes before the move, so they need not come back.
        incoming, outgoing = Csr(*self.incoming[:3]), Csr(*self.outgoing[:3])
        edges = SortedEdges(incoming, outgoing, *self._longest_rows, self.is_symmetric, self.has_duplicates)
        moved = Structure(edges, for_many_calls=True, device=device)
        # The two directions of a symmetric graph share most tensors, and each is copied once.
        tensors = {id(tensor): tensor for tensor in moved.tensors()}
        copies: dict[int, Any] = {key: move(tensor, device, non_blocking) for key, tensor in tensors.items()}
        moved.incoming, moved.outgoing = (
            Adjacency._make(copies.get(id(field), field) for field in side)
            for side in (moved.incoming, moved.outgoing)
        )
        return moved

    def note_use(self, row_bytes: int) -> None:
        """Search for a better row order once the calls so far have cost as much as the search will.

        If it finds none, at most half of the time was wasted.
        """
        self._uses += 1
        if self._uses % _MOST_USES_BEFORE_TUNING == 0 or (
            1 < self._uses < _MOST_USES_BEFORE_TUNING
            and self.incoming.edges >= _FEWEST_EDGES_TO_ORDER
            and self._has_paid_for_search(row_bytes)
        ):
            self.tune(row_bytes)

    def _has_paid_for_search(self, row_bytes: int) -> bool:
        gathered = 2 * self._uses * self.incoming.edges * row_bytes  # forward and backward
        return gathered >= search_cost(self.incoming) and self._could_gain_from_order(row_bytes)

    def _could_gain_from_order(self, row_bytes: int) -> bool:
        incoming, device = self.incoming, self.incoming.offsets.device
        room = cache_bytes(device) * (_CPU_CACHE_MULTIPLE if device.type == "cpu" else 1)
        return (
            incoming.rows == incoming.columns
            and incoming.columns * row_bytes > room
            and incoming.edges >= _FEWEST_EDGES_PER_NODE_TO_SEEK * incoming.rows
        )

    def tune(self, row_bytes: int) -> None:
        """Set the visiting order for features of `row_bytes` a node, unless that has been done."""
        incoming, outgoing, device = self.incoming, self.outgoing, self.incoming.offsets.device
        if self._sought_communities or incoming.edges < _FEWEST_EDGES_TO_ORDER:
            return
        seek = self._could_gain_from_order(row_bytes)
        if (self._is_tuned and not seek) or is_capturing(device):
            return
        with ordinary_tensors():
            order = community_order(incoming) if seek else None
            # Only the GPU kernels and their schedule ask whether an order is local.
            local = order is not None or (device.type == "cuda" and is_local(incoming))
            incoming = set_visiting_order(incoming, order, local)
            if self.is_symmetric:
                outgoing = incoming._replace(edge_ids=outgoing.edge_ids)
            else:
                outgoing = set_visiting_order(outgoing, order, local)
            share_between_streams([incoming.work, outgoing.work])
        # Each direction is valid by itself, so another thread may see one change before the other.
        self.incoming, self.outgoing = incoming, outgoing
        self._is_tuned, self._sought_communities = True, seek

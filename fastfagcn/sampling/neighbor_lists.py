"""Each node's neighbours on the host, and the graph of one layer that is drawn from them.

A `Graph` needs 16 bytes an edge to build, all in memory. These lists keep 4, and may lie in a file.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastfagcn.graph.conventions import Conventions, inverse_roots
from fastfagcn.graph.graph import Graph
from fastfagcn.graph.structure import Structure, ordinary_tensors
from fastfagcn.kernels.layout import Csr
from fastfagcn.kernels.native import extension
from fastfagcn.kernels.sort_edges import SortedEdges, new_csr
from fastfagcn.sampling.edge_lists import EdgeWeights, directed_rows, undirected_rows
from fastfagcn.sampling.rows import Rows, relabel
from fastfagcn.sampling.scratch import HOST


class Drawn(NamedTuple):
    """Edges into some targets, one target after another, and the int32 offsets between the targets."""

    sources: Tensor
    weights: Tensor | None
    offsets: Tensor


class NeighborLists:
    """The loops that `self_loops` adds are not listed, and always kept. Nodes come from `checked_ids`."""

    def __init__(
        self,
        edge_index: Tensor,
        num_nodes: int,
        edge_weight: Tensor | None,
        conventions: Conventions,
        rescale: bool,
    ) -> None:
        self.num_nodes, self.conventions, self._rescale = num_nodes, conventions, rescale
        self._is_simple = conventions == Conventions(self_loops=False, normalize=True, direction="undirected")
        self._weights = None
        if edge_weight is not None:
            self._weights = EdgeWeights(edge_index, num_nodes, edge_weight, conventions.self_loops)
        if conventions.direction != "undirected":
            numbered = edge_weight is not None
            rows = directed_rows(edge_index, num_nodes, drop_loops=conventions.self_loops, numbered=numbered)
        else:
            rows = undirected_rows(edge_index, num_nodes)
        self._rows, self.degrees = rows, rows.lengths
        self.num_edges = len(rows.neighbors) + conventions.self_loops * num_nodes

    def draw(self, nodes: Tensor, fanout: int = -1, seed: int = 0) -> Drawn:
        """Up to `fanout` of the edges into each node."""
        return self._edges_of(self._rows.select(nodes).draw(fanout, seed, streams=nodes))

    def pieces(self, target: Tensor, size: int) -> Iterator[Drawn]:
        """All edges into one target, `size` of them at a time."""
        row = self._rows.select(target)
        for done in range(0, int(row.lengths), size):
            piece = row._replace(starts=row.starts + done, lengths=(row.lengths - done).clamp_(max=size))
            yield self._edges_of(piece.draw())

    def _edges_of(self, drawn: Rows) -> Drawn:
        weights = None
        if self._weights is not None and drawn.edge_ids is not None:
            weights = self._weights.values.index_select(0, drawn.edge_ids)
        return Drawn(drawn.neighbors, weights, drawn.starts.int())

    def hop(self, targets: Tensor, fanout: int, seed: int = 0) -> tuple[Tensor, Graph]:
        """The nodes and the graph of one sampled layer."""
        drawn, boost = self.draw(targets, fanout, seed), None
        if self._rescale and fanout > 0:
            boost = self.degrees.index_select(0, targets).double() / drawn.offsets.diff().clamp_(min=1)
        return self.layer(targets, drawn, boost)

    def layer(self, targets: Tensor, drawn: Drawn, boost: Tensor | None = None) -> tuple[Tensor, Graph]:
        """The targets followed by the new sources, and the graph on those nodes.

        `boost` has a factor on the drawn edges of each target. `drawn.sources` is overwritten.
        """
        nodes = relabel(drawn.sources, targets, self.num_nodes)
        if not self._is_simple:
            return nodes, self._any_graph(nodes, drawn, boost)
        # With no loops, repeats or weights, there is a quicker way.
        roots = inverse_roots(self.degrees.index_select(0, nodes))
        target_scale, scale = self.conventions.scales(roots[: len(targets)], roots)
        graph = _graph_of_rows(drawn.offsets, drawn.sources, len(nodes))
        return nodes, graph.with_scales(target_scale if boost is None else target_scale * boost, scale)

    def _any_graph(self, nodes: Tensor, drawn: Drawn, boost: Tensor | None) -> Graph:
        self_loops, normalize = self.conventions.self_loops, self.conventions.normalize
        targets = torch.repeat_interleave(drawn.offsets.diff(), output_size=len(drawn.sources))
        edge_index, weights = torch.stack([drawn.sources, targets]), drawn.weights
        num_targets = len(drawn.offsets) - 1
        if boost is not None:
            weights = boost.index_select(0, targets) * (1 if weights is None else weights)
        if self._weights is None:
            degrees = self.degrees.index_select(0, nodes) + self_loops
        else:
            degrees = self._weights.degrees.index_select(0, nodes)
            if self_loops and weights is not None:  # `Graph` takes a loop's weight from the list.
                edge_index = self.conventions._replace(keeps_given_loops=True).with_loops(
                    edge_index, num_targets
                )
                weights = torch.cat([weights, self._weights.loops.index_select(0, nodes[:num_targets])])
        return Graph(
            edge_index,
            len(nodes),
            weights,
            self_loops,
            normalize,
            num_targets=num_targets,
            degrees=degrees if normalize else None,
        )


def _graph_of_rows(offsets: Tensor, sources: Tensor, num_nodes: int) -> Graph:
    """From CSR with no repeats. Transposing twice sorts it, much sooner than `Graph` sorts an edge list."""
    with ordinary_tensors():
        outgoing, incoming = (new_csr(rows, len(sources), HOST) for rows in (num_nodes, len(offsets) - 1))
        no_ids = sources.new_empty(0)  # The edges are numbered in their order.
        longest_outgoing = extension.transpose(Csr(offsets, sources, no_ids), outgoing)
        longest_incoming = extension.transpose(outgoing, incoming)
        edges = SortedEdges(incoming, outgoing, longest_incoming, longest_outgoing, False, False)
        return Graph.of_structure(Structure(edges))

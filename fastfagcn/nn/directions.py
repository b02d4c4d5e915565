"""A directed graph for a model that hears apart the nodes that link to a node, and those that it links to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastfagcn.graph.graph import Graph
from fastfagcn.graph.movable import Device, Movable
from fastfagcn.nn.model_graph import distinct_with_weights
from fastfagcn.ops.sparse_products import row_sums


@dataclass(frozen=True, eq=False)
class Directions(Movable):
    """A graph and its reverse. In each, the weights into a node sum to 1.

    Attributes:
        along: The edges as they were given.
        against: The same edges, each turned round.
        degrees: (targets, 2), what the weights into each target summed to in the two graphs before that.
    """

    along: Graph
    against: Graph
    degrees: Tensor

    @classmethod
    def of_edges(cls, edge_index: Tensor, num_nodes: int, edge_weight: Tensor | None = None) -> "Directions":
        """Loops are dropped. With weights the repeats of an edge add up, and without they count once."""
        edges, weights = distinct_with_weights(edge_index, num_nodes, edge_weight)
        given = None if edge_weight is None else weights  # A gather without weights is quicker.
        along, against = (Graph(ends, num_nodes, given, False, "mean") for ends in (edges, edges.flip(0)))
        # Summed on the host, where the order of the additions is fixed.
        degrees = [ends.bincount(weights.cpu(), num_nodes) for ends in edges.cpu().flip(0)]
        return cls(along, against, torch.stack(degrees, 1).to(edges.device, torch.float32))

    @classmethod
    def of_signed(cls, graph: Graph) -> "Directions":
        """From one graph that holds `signed_edges`, or a sample of them. Nothing is sorted again."""
        signed, targets = graph.edge_weight, graph.edge_index[1]
        graphs, degrees = [], []
        for weights in (signed.clamp(min=0), -signed.clamp(max=0)):
            degrees.append(sums := row_sums(graph.with_weights(weights), dtype=weights.dtype))
            graphs.append(graph.with_weights(weights / sums.masked_fill(sums == 0, 1)[targets]))
        return cls(graphs[0], graphs[1], torch.stack(degrees, 1))

    @property
    def edge_index(self) -> Tensor:
        """The edges `along`, and then those `against`."""
        return torch.cat([self.along.edge_index, self.against.edge_index], 1)

    @property
    def num_targets(self) -> int:
        return self.along.num_targets

    def to(self, device: Device, non_blocking: bool = False) -> "Directions":
        return Directions(self.along.to(device), self.against.to(device), self.degrees.to(device))


def signed_edges(edge_index: Tensor, num_nodes: int, edge_weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both directions as one weighted list, for a sampler: a reversed edge has a negative weight."""
    edges, weights = distinct_with_weights(edge_index, num_nodes, edge_weight)
    return torch.cat([edges, edges.flip(0)], 1), torch.cat([weights, -weights])

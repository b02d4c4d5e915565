"""GNN-SATA (Yang et al., AAAI 2024) in O(n + E) memory. docs/sata.md relates this model to the paper."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastfagcn.checks import (
    accumulator_dtype,
    check_count,
    check_finite,
    check_model_arguments,
    check_probability,
)
from fastfagcn.graph.conventions import DIRECTIONS
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.features import SparseFeatures, dropout_linear
from fastfagcn.nn.model_graph import check_prepared, prepared_once
from fastfagcn.nn.sata_graph import LearnedGraph, draw_nodes, prepare_graph, strongest_pairs
from fastfagcn.ops.feature_dropout import dropout
from fastfagcn.ops.pairwise_matmul import pairwise_matmul
from fastfagcn.ops.sparse_products import edge_dot, row_sums, spmm
from fastfagcn.ops.unit_rows import unit_rows
from fastfagcn.ops.unlinked_product import unlinked_product

TOPOLOGY_STARTS = ("features", "table")
_MIN_DEGREE = 1e-3
# Row sums are counted in this unit, so that those of millions of nodes fit float16 under autocast.
_DEGREE_UNIT = 256.0


class _Embeddings(NamedTuple):
    """U and Z, each (n, hidden). They stay apart, since joining them costs passes over memory."""

    attributes: Tensor
    topology: Tensor


class SATA(nn.Module):
    """A node classifier that learns which edges to prune and which to add.

    It keeps an attribute embedding U and a topology embedding Z. With hats for rows of unit length,
    each layer after the first scores every pair of nodes and reweighs the graph::

        s_ij = û_i·û_j + 2λ (ẑ_i·ẑ_j − 1)
        B_ij = clamp(s_ij, 0, 1) on edges, β relu(s_ij − τ) elsewhere      (first layer: B = A)
        Ā    = B + loop·I, divided on both sides by the root of its row sums
        U ← X − α relu[(2/n ÛÛᵀ − Ā) U W],   Z ← ĀZ

    Memory is linear in nodes and edges. With `augment`, time is quadratic in the number of nodes, unless
    `pairs_per_node` is given.

    Args:
        in_channels, hidden_channels, out_channels: Widths of x, of U and Z each, and of the logits.
        num_layers: Number of updates of U and Z.
        dropout: Rate applied to the features and to the classifier's input.
        prune: Whether edges are weighed by their score. Otherwise each weighs 1.
        augment: Whether pairs that are not edges can gain a weight.
        direction: "source_to_target" (a node hears the edges into it, as in PyG), "target_to_source"
            (it hears the nodes that it links to) or "undirected".
        topology_start: Z starts as a linear map of the "features", or as a trained "table".
        num_nodes: Rows of that table. Not used otherwise.
        loop_weight: The weight `loop` of each node's edge to itself.
        topology_weight: λ, the share of Z in the score.
        added_weight: β, between 0 and 1.
        threshold: τ, at least 0.
        step_size: α.
        output_scale: Factor on [Û ‖ Ẑ] before the classifier.
        pairs_per_node: Estimate the sums over all pairs, without bias, from this many drawn nodes. Training
            draws them anew on each call, and evaluation always takes the same ones. None is exact.

    Example:
        >>> model = SATA(5, 8, 3)
        >>> graph = model.prepare(torch.tensor([[0, 1, 2], [1, 2, 3]]), 4)
        >>> model(torch.randn(4, 5), graph).shape
        torch.Size([4, 3])
    """

    pairs_per_node: int | None = None

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        num_layers: int = 2,
        dropout: float = 0.5,
        *,
        prune: bool = True,
        augment: bool = True,
        direction: str = "source_to_target",
        topology_start: str = "features",
        num_nodes: int | None = None,
        loop_weight: float = 1.0,
        topology_weight: float = 0.25,
        added_weight: float = 0.01,
        threshold: float = 0.5,
        step_size: float = 1.0,
        output_scale: float = 4.0,
        pairs_per_node: int | None = None,
    ) -> None:
        super().__init__()
        check_model_arguments(in_channels, hidden_channels, out_channels, num_layers, dropout)
        # β ≤ 1 and τ ≥ 0 keep the correction on the edges non-negative, so that no sum cancels.
        check_probability("added_weight", added_weight)
        for name, value in [
            ("threshold", threshold),
            ("loop_weight", loop_weight),
            ("topology_weight", topology_weight),
            ("step_size", step_size),
            ("output_scale", output_scale),
        ]:
            check_finite(name, value)
            if value < 0:
                raise ValueError(f"{name} must be at least 0, got {value}")
        if pairs_per_node is not None:
            check_count("pairs_per_node", pairs_per_node, 1)
        if direction not in DIRECTIONS:
            raise ValueError(f"direction must be one of {DIRECTIONS}, got {direction!r}")
        if topology_start not in TOPOLOGY_STARTS:
            raise ValueError(f"topology_start must be one of {TOPOLOGY_STARTS}, got {topology_start!r}")

        self.hidden_channels, self.num_layers, self.dropout = hidden_channels, num_layers, dropout
        self.prune, self.augment, self.direction = prune, augment, direction
        self.loop_weight, self.topology_weight = loop_weight, topology_weight
        self.added_weight, self.threshold = added_weight, threshold
        self.step_size, self.output_scale = step_size, output_scale
        self.pairs_per_node = pairs_per_node

        self.table: nn.Parameter | None = None
        if topology_start == "table":
            if num_nodes is None:
                raise ValueError('topology_start="table" needs num_nodes')
            check_count("num_nodes", num_nodes, 1)
            self.table = nn.Parameter(torch.empty(num_nodes, hidden_channels))
        # One map gives the starts of both U and Z, in one pass over the features. Only U has a bias.
        self.encoder = nn.Linear(in_channels, hidden_channels * (2 if self.table is None else 1), bias=False)
        self.attribute_bias = nn.Parameter(torch.empty(hidden_channels))
        self.layers = nn.ModuleList(
            nn.Linear(hidden_channels, hidden_channels, bias=False) for _ in range(num_layers)
        )
        self.classifier = nn.Linear(2 * hidden_channels, out_channels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Linear):
                module.reset_parameters()
        bound = self.encoder.in_features**-0.5
        nn.init.uniform_(self.attribute_bias, -bound, bound)
        if self.table is not None:
            nn.init.normal_(self.table, std=0.01)

    def prepare(self, edge_index: Tensor, num_nodes: int) -> Graph:
        """The graph as this model reads it: in its direction, without self loops or repeated edges."""
        graph = prepare_graph(edge_index, num_nodes, self.direction)
        return graph.tune(self.hidden_channels, self.classifier.weight.dtype)

    def forward(self, x: Tensor | SparseFeatures, graph: Graph | Tensor) -> Tensor:
        """Logits (n, out_channels) from features (n, in_channels) and a prepared graph or an edge_index."""
        return self.logits_of(*self.embeddings(x, graph))

    def embeddings(self, x: Tensor | SparseFeatures, graph: Graph | Tensor) -> tuple[Tensor, Tensor]:
        """The last layer's U and Z, each (n, hidden_channels), with gradients, for a loss of your own.

        Their rows are not of unit length. Dropout and the draw of pairs follow the mode, as in `forward`.
        """
        start = self._start(x, self.dropout if self.training else 0.0)
        graph = self._own_graph(graph, x.shape[0])
        u, z = self._after_layers(self.num_layers, start, graph, self._draw(graph, self.training))
        return u, z

    def logits_of(self, u: Tensor, z: Tensor) -> Tensor:
        """The logits from `embeddings`, so that one pass through the layers serves both losses."""
        hidden = torch.cat([unit_rows(embedding, self.output_scale) for embedding in (u, z)], dim=1)
        return self.classifier(dropout(hidden, self.dropout if self.training else 0.0))

    @torch.no_grad()
    def learned_graph(
        self, x: Tensor | SparseFeatures, graph: Graph | Tensor, *, layer: int = -1, num_added: int = 1000
    ) -> LearnedGraph:
        """The weights B that `layer` gives to the edges, and to its `num_added` strongest new ones.

        Dropout is off. Memory is linear. The search takes quadratic time, unless `num_added` is 0. With
        `pairs_per_node`, it looks only at edges from the nodes that evaluation draws.
        """
        check_count("num_added", num_added)
        if not -self.num_layers <= layer < self.num_layers:
            raise IndexError(f"layer {layer} is out of range for a model of {self.num_layers} layers")
        layer %= self.num_layers
        start = self._start(x, 0.0)
        graph = self._own_graph(graph, x.shape[0])
        drawn = self._draw(graph, at_random=False)
        unit = _Embeddings(*map(unit_rows, self._after_layers(layer, start, graph, drawn)))
        scores = self._edge_scores(unit, graph)
        kept = scores.clamp(0, 1) if self.prune and layer else torch.ones_like(scores)
        count = num_added if self._augments and layer else 0
        added, excess = strongest_pairs(
            self._points(unit).to(scores.dtype), graph, self._added_shift, count, drawn
        )
        return LearnedGraph(graph.edge_index, kept, added, self.added_weight * excess)

    def extra_repr(self) -> str:
        drawn = "" if self.pairs_per_node is None else f", pairs_per_node={self.pairs_per_node}"
        return f"prune={self.prune}, augment={self.augment}, direction={self.direction!r}{drawn}"

    @property
    def _augments(self) -> bool:
        return self.augment and self.added_weight > 0

    @property
    def _added_shift(self) -> float:
        """s − τ = PPᵀ + this."""
        return -2 * self.topology_weight - self.threshold

    def _own_graph(self, graph: Graph | Tensor, num_nodes: int) -> Graph:
        if not isinstance(graph, Graph):
            return prepared_once(prepare_graph, graph, num_nodes, self.direction)
        check_prepared(graph, num_nodes, "SATA", getattr(graph, "sata_direction", None) == self.direction)
        return graph

    def _start(self, x: Tensor | SparseFeatures, dropout: float) -> _Embeddings:
        """X, which is also the first U, and the first Z."""
        encoded = dropout_linear(x, self.encoder, dropout)
        if self.table is not None and len(encoded) != len(self.table):
            raise ValueError(
                f"x has {len(encoded)} rows, but the model's table is for {len(self.table)} nodes"
            )
        attributes, topology = encoded.chunk(2, dim=1) if self.table is None else (encoded, self.table)
        attributes = (attributes + self.attribute_bias).relu_()
        return _Embeddings(attributes, topology.to(attributes.dtype))

    def _draw(self, graph: Graph, at_random: bool) -> Tensor | None:
        """The nodes that stand for all others in the sums over pairs, or None if those are exact."""
        if not self._augments or self.pairs_per_node is None or self.pairs_per_node >= graph.num_nodes:
            return None
        return draw_nodes(graph.num_nodes, self.pairs_per_node, graph.device, at_random)

    def _after_layers(
        self, depth: int, start: _Embeddings, graph: Graph, drawn: Tensor | None
    ) -> _Embeddings:
        state = start
        for index in range(depth):
            mixed, unit = self.layers[index](state.attributes), unit_rows(state.attributes)
            learns = index > 0 and (self.prune or self._augments)
            scored = _Embeddings(unit, unit_rows(state.topology)) if learns else None
            # The residual has −Ā, whose sign costs less on the weights than on the rows.
            residual, topology = self._propagate(_Embeddings(mixed, state.topology), graph, scored, drawn)
            residual = residual.add_(unlinked_product(unit, unit, mixed, scale=2 / max(graph.num_nodes, 1)))
            state = _Embeddings(
                torch.add(start.attributes, residual.relu_(), alpha=-self.step_size), topology
            )
        return state

    def _points(self, unit: _Embeddings) -> Tensor:
        """P, for which the scores are PPᵀ − 2λ."""
        if self.topology_weight == 0:
            return unit.attributes
        return torch.cat([unit.attributes, math.sqrt(2 * self.topology_weight) * unit.topology], dim=1)

    def _edge_scores(self, unit: _Embeddings, graph: Graph) -> Tensor:
        scores = edge_dot(unit.attributes, unit.attributes, graph)
        if self.topology_weight == 0:
            return scores
        return scores + 2 * self.topology_weight * (edge_dot(unit.topology, unit.topology, graph) - 1)

    def _edge_weights(self, unit: _Embeddings, graph: Graph) -> Tensor:
        """B on the edges, less what the sum over all pairs gives them."""
        scores = self._edge_scores(unit, graph)
        weights = scores.clamp(0, 1) if self.prune else torch.ones_like(scores)
        return weights - self.added_weight * (scores - self.threshold).relu() if self._augments else weights

    def _propagate(
        self, values: _Embeddings, graph: Graph, unit: _Embeddings | None, drawn: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """−Ā times the first of `values`, and Ā times the second. Without `unit`, Ā has the given edges.

        Otherwise B is β relu(s − τ) on all pairs, which is never stored, plus a correction on the edges.
        """
        weights = None if unit is None else self._edge_weights(unit, graph)
        dtype = accumulator_dtype(values.attributes.dtype)
        degrees = row_sums(graph if weights is None else graph.with_weights(weights), dtype=dtype)[:, None]
        points = self._points(unit) if unit is not None and self._augments else None
        if points is not None:
            # The product below needs every row's sum first, so the sums take a pass of their own.
            keys = _rows(points, drawn)
            factor = self.added_weight * (1 if drawn is None else graph.num_nodes / drawn.shape[0])
            ones = points.new_full((keys.shape[0], 1), 1 / _DEGREE_UNIT)
            added = pairwise_matmul(points, keys, ones, shift=self._added_shift)
            degrees = torch.add(degrees, added, alpha=factor * _DEGREE_UNIT)
        scale = (degrees + self.loop_weight).clamp_min(_MIN_DEGREE).rsqrt()

        # Scaling the edges' weights spares two passes over the rows, and more in the backward pass.
        scales = edge_dot(scale, scale, graph)
        weights = scales if weights is None else scales * weights
        first = spmm(values.attributes, graph.with_weights(-weights))
        second = spmm(values.topology, graph.with_weights(weights))
        terms = [(values, self.loop_weight * scale.square())] if self.loop_weight else []
        if points is not None:
            scaled = _rows(scale, drawn) * torch.cat([_rows(part, drawn) for part in values], dim=1)
            added = pairwise_matmul(points, keys, scaled.to(points.dtype), shift=self._added_shift)
            terms.append((_Embeddings(*added.chunk(2, dim=1)), factor * scale))
        for rows, factors in terms:
            first.addcmul_(rows.attributes, -factors)
            second.addcmul_(rows.topology, factors)
        return first, second


def _rows(matrix: Tensor, drawn: Tensor | None) -> Tensor:
    return matrix if drawn is None else matrix.index_select(0, drawn)

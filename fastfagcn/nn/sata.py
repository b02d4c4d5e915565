"""GNN-SATA (Yang et al., AAAI 2024) in O(n + E) memory. docs/sata.md relates this model to the paper."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastfagcn.checks import accumulator_dtype, check_count, check_finite, check_probability
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.features import SparseFeatures, dropout_linear
from fastfagcn.nn.model_graph import check_prepared, prepared_once
from fastfagcn.nn.sata_graph import DIRECTIONS, LearnedGraph, prepare_graph, strongest_pairs
from fastfagcn.ops.feature_dropout import feature_dropout
from fastfagcn.ops.pairwise_matmul import pairwise_matmul
from fastfagcn.ops.sparse_products import edge_dot, row_sums, spmm
from fastfagcn.ops.unlinked_product import unlinked_product

TOPOLOGY_STARTS = ("features", "table")
_MIN_DEGREE = 1e-3
_MIN_NORM = 1e-12
# Row sums are counted in this unit, so that those of millions of nodes fit float16 under autocast.
_DEGREE_UNIT = 256.0


class _Embeddings(NamedTuple):
    """U and Z side by side, (n, 2, hidden), as they are and with rows of unit length."""

    raw: Tensor
    unit: Tensor

    @classmethod
    def of(cls, raw: Tensor) -> "_Embeddings":
        norm = torch.linalg.vector_norm(raw, dim=2, keepdim=True)
        # Dividing a zero row by a small number instead would give it a huge gradient.
        return cls(raw, raw / torch.where(norm > _MIN_NORM, norm, 1.0))


class SATA(nn.Module):
    """A node classifier that learns which edges to prune and which to add.

    It keeps an attribute embedding U and a topology embedding Z. With hats for rows of unit length,
    each layer after the first scores every pair of nodes and reweighs the graph::

        s_ij = û_i·û_j + 2λ (ẑ_i·ẑ_j − 1)
        B_ij = clamp(s_ij, 0, 1) on edges, β relu(s_ij − τ) elsewhere      (first layer: B = A)
        Ā    = B + loop·I, divided on both sides by the root of its row sums
        U ← X − α relu[(2/n ÛÛᵀ − Ā) U W],   Z ← ĀZ

    Memory is linear in nodes and edges. With `augment`, time is quadratic in the number of nodes.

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

    Example:
        >>> model = SATA(5, 8, 3)
        >>> graph = model.prepare(torch.tensor([[0, 1, 2], [1, 2, 3]]), 4)
        >>> model(torch.randn(4, 5), graph).shape
        torch.Size([4, 3])
    """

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
    ) -> None:
        super().__init__()
        check_count("in_channels", in_channels, 1)
        check_count("hidden_channels", hidden_channels, 1)
        check_count("out_channels", out_channels, 1)
        check_count("num_layers", num_layers, 1)
        check_probability("dropout", dropout)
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
        if direction not in DIRECTIONS:
            raise ValueError(f"direction must be one of {DIRECTIONS}, got {direction!r}")
        if topology_start not in TOPOLOGY_STARTS:
            raise ValueError(f"topology_start must be one of {TOPOLOGY_STARTS}, got {topology_start!r}")

        self.hidden_channels, self.num_layers, self.dropout = hidden_channels, num_layers, dropout
        self.prune, self.augment, self.direction = prune, augment, direction
        self.loop_weight, self.topology_weight = loop_weight, topology_weight
        self.added_weight, self.threshold = added_weight, threshold
        self.step_size, self.output_scale = step_size, output_scale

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
        return graph.tune(2 * self.hidden_channels, self.classifier.weight.dtype)

    def forward(self, x: Tensor | SparseFeatures, graph: Graph | Tensor) -> Tensor:
        """Logits (n, out_channels) from features (n, in_channels) and a prepared graph or an edge_index."""
        start = self._start(x, self.dropout if self.training else 0.0)
        last = self._after_layers(self.num_layers, start, self._own_graph(graph, x.shape[0]))
        hidden = self.output_scale * last.unit.flatten(1)
        return self.classifier(feature_dropout(hidden, self.dropout if self.training else 0.0))

    @torch.no_grad()
    def learned_graph(
        self, x: Tensor | SparseFeatures, graph: Graph | Tensor, *, layer: int = -1, num_added: int = 1000
    ) -> LearnedGraph:
        """The weights B that `layer` gives to the edges, and to its `num_added` strongest new ones.

        Dropout is off. Memory is linear. The search takes quadratic time, unless `num_added` is 0.
        """
        check_count("num_added", num_added)
        if not -self.num_layers <= layer < self.num_layers:
            raise IndexError(f"layer {layer} is out of range for a model of {self.num_layers} layers")
        layer %= self.num_layers
        start = self._start(x, 0.0)
        graph = self._own_graph(graph, x.shape[0])
        points = self._points(self._after_layers(layer, start, graph).unit)
        scores = self._edge_scores(points, graph)
        kept = scores.clamp(0, 1) if self.prune and layer else torch.ones_like(scores)
        count = num_added if self._augments and layer else 0
        added, excess = strongest_pairs(points.to(scores.dtype), graph, self._added_shift, count)
        return LearnedGraph(graph.edge_index, kept, added, self.added_weight * excess)

    def extra_repr(self) -> str:
        return f"prune={self.prune}, augment={self.augment}, direction={self.direction!r}"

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

    def _start(self, x: Tensor | SparseFeatures, dropout: float) -> tuple[Tensor, Tensor]:
        """X, which is also the first U, and the first Z."""
        encoded = dropout_linear(x, self.encoder, dropout)
        if self.table is not None and len(encoded) != len(self.table):
            raise ValueError(
                f"x has {len(encoded)} rows, but the model's table is for {len(self.table)} nodes"
            )
        attributes, topology = encoded.chunk(2, dim=1) if self.table is None else (encoded, self.table)
        attributes = (attributes + self.attribute_bias).relu_()
        return attributes, topology.to(attributes.dtype)

    def _after_layers(self, depth: int, start: tuple[Tensor, Tensor], graph: Graph) -> _Embeddings:
        state = _Embeddings.of(torch.stack(start, dim=1))
        for index in range(depth):
            attributes, topology = state.raw.unbind(1)
            mixed = self.layers[index](attributes)
            values = torch.cat([mixed, topology], dim=1)
            smoothed, topology = self._propagate(values, graph, state.unit if index else None).chunk(2, dim=1)
            unit = state.unit[:, 0]
            residual = unlinked_product(unit, unit, mixed, scale=2 / max(graph.num_nodes, 1)) - smoothed
            attributes = torch.sub(start[0], residual.relu(), alpha=self.step_size)
            state = _Embeddings.of(torch.stack([attributes, topology], dim=1))
        return state

    def _points(self, unit: Tensor) -> Tensor:
        """P, for which the scores are PPᵀ − 2λ."""
        attributes, topology = unit.unbind(1)
        if self.topology_weight == 0:
            return attributes.contiguous()
        return torch.cat([attributes, math.sqrt(2 * self.topology_weight) * topology], dim=1)

    def _edge_scores(self, points: Tensor, graph: Graph) -> Tensor:
        return edge_dot(points, points, graph) - 2 * self.topology_weight

    def _propagate(self, values: Tensor, graph: Graph, unit: Tensor | None) -> Tensor:
        """Ā·values, with Ā learned from the embeddings `unit`, or from the graph as given if they are None.

        B is β relu(s − τ) on all pairs, which is never stored, plus a sparse correction on the edges.
        """
        augments = self._augments and unit is not None
        if unit is not None and (self.prune or augments):
            points = self._points(unit)
            scores = self._edge_scores(points, graph)
            weights = scores.clamp(0, 1) if self.prune else torch.ones_like(scores)
            if augments:
                weights = torch.sub(weights, (scores - self.threshold).relu(), alpha=self.added_weight)
            graph = graph.with_weights(weights)

        degrees = row_sums(graph, dtype=accumulator_dtype(values.dtype))[:, None]
        if augments:
            # The product below needs every row's sum first, so the sums take a pass of their own.
            ones = points.new_full((len(points), 1), 1 / _DEGREE_UNIT)
            added = pairwise_matmul(points, points, ones, shift=self._added_shift)
            degrees = torch.add(degrees, added, alpha=self.added_weight * _DEGREE_UNIT)
        scale = (degrees + self.loop_weight).clamp_min(_MIN_DEGREE).rsqrt().to(values.dtype)

        scaled = scale * values
        product = spmm(scaled, graph)
        if self.loop_weight:
            product = torch.add(product, scaled, alpha=self.loop_weight)
        if augments:
            added = pairwise_matmul(points, points, scaled, shift=self._added_shift)
            product = torch.add(product, added, alpha=self.added_weight)
        return scale * product

"""What the models that pass messages layer by layer have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastfagcn.checks import check_model_arguments
from fastfagcn.graph.graph import Graph
from fastfagcn.graph.weighting import Normalization
from fastfagcn.nn.features import SparseFeatures
from fastfagcn.nn.model_graph import check_prepared, prepared_once, undirected_with_weights
from fastfagcn.nn.steps import Propagate, run_layers

LayerReader = Callable[[int, Tensor, Graph], Tensor]


class LayeredModel(nn.Module, ABC):
    """A model in three steps: `embed`, then `propagate` for each layer, then `classify`.

    Only `propagate` looks beyond a node's own row, so the steps also run on a sample or a part of a graph.
    The width of the rows may change from layer to layer.
    """

    # The arguments of `Graph` that the model expects.
    self_loops: bool = True
    normalize: Normalization = True
    # A model that reads no edges takes any graph.
    reads_edges: ClassVar[bool] = True
    # Whether it hears the two directions of the edges apart; see `Directions`.
    directed: bool = False

    def __init__(
        self, in_channels: int, hidden_channels: int, out_channels: int, num_layers: int, dropout: float
    ) -> None:
        super().__init__()
        check_model_arguments(in_channels, hidden_channels, out_channels, num_layers, dropout)
        self.hidden_channels, self.out_channels = hidden_channels, out_channels
        self.num_layers, self.dropout = num_layers, dropout

    @abstractmethod
    def embed(self, x: Tensor | SparseFeatures) -> Tensor:
        """h⁰, the input of the first layer."""

    @abstractmethod
    def propagate(self, layer: int, h: Tensor, h0: Tensor, graph: Graph) -> Tensor:
        """One layer on any graph whose first nodes are the targets.

        `h` has a row for each node. `h0` and the result have one for each target.
        """

    def classify(self, h: Tensor) -> Tensor:
        """The logits, from the last layer's result."""
        return h

    def prepare(self, edge_index: Tensor, num_nodes: int, edge_weight: Tensor | None = None) -> Any:
        """The graph as this model wants it: undirected, without duplicates, with its loops and weights.

        `edge_weight` holds constants of 0 or more. Repeats of an edge add up, and a pair of nodes takes the
        larger of its two directions' weights.
        """
        if edge_weight is None or not self.reads_edges:
            graph = self._build_graph(edge_index, num_nodes, self.self_loops, self.normalize)
        elif not self.normalize:
            raise ValueError(f"{type(self).__name__} cannot use edge_weight")
        else:
            edge_index, edge_weight = undirected_with_weights(edge_index, num_nodes, edge_weight)
            graph = Graph(edge_index, num_nodes, edge_weight, self.self_loops, self.normalize)
        return graph.tune(self._gathered_channels, next(self.parameters()).dtype)

    def forward(self, x: Tensor | SparseFeatures, graph: Graph | Tensor) -> Tensor:
        """Logits (n, out_channels) from features (n, in_channels) and a prepared graph or an `edge_index`."""
        return self.classify(self._run_layers(self.propagate, x, graph))

    def _run_layers(self, propagate: Propagate, x: Tensor | SparseFeatures, graph: Graph | Tensor) -> Tensor:
        h0 = self.embed(x)
        return run_layers(propagate, h0, [self._own_graph(graph, h0.shape[0])] * self.num_layers)

    def _read_layers(
        self, x: Tensor | SparseFeatures, graph: Any, read: LayerReader, *inputs: Tensor | None
    ) -> Tensor:
        """What `read(layer, h, graph)` makes of each layer's input, stacked. `inputs` are `forward`'s."""
        found: list[Tensor] = []

        def read_and_propagate(layer: int, h: Tensor, h0: Tensor, graph: Graph) -> Tensor:
            found.append(read(layer, h, graph))
            return self.propagate(layer, h, h0, graph)

        self._run_layers(read_and_propagate, x, graph, *inputs)
        return torch.stack(found)

    @property
    def _dropout_now(self) -> float:
        return self.dropout if self.training else 0.0

    @property
    def _gathered_channels(self) -> int:
        return self.hidden_channels

    @staticmethod
    def _build_graph(edge_index: Tensor, num_nodes: int, self_loops: bool, normalize: Normalization) -> Graph:
        if not self_loops:
            return Graph.undirected(edge_index, num_nodes, normalize)
        # Only the first graph's edges are kept, so the two graphs are never in memory together.
        return Graph(Graph.undirected(edge_index, num_nodes).edge_index, num_nodes, normalize=normalize)

    def _own_graph(self, graph: Graph | Tensor, num_nodes: int) -> Graph:
        if not isinstance(graph, Graph):
            return prepared_once(self._build_graph, graph, num_nodes, self.self_loops, self.normalize)
        is_suited = graph.self_loops == self.self_loops and graph.normalize == self.normalize
        check_prepared(graph, num_nodes, type(self).__name__, is_suited or not self.reads_edges)
        return graph

    def extra_repr(self) -> str:
        return f"dropout={self.dropout}"

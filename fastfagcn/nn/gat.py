"""The graph attention network."""

import torch
from torch import Tensor, nn

from fastfagcn.checks import check_count
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.features import SparseFeatures
from fastfagcn.nn.head_scores import head_scores
from fastfagcn.nn.stack import LayerStack
from fastfagcn.ops.gate_coefficients import gate_coefficients
from fastfagcn.ops.gated_aggregate import gated_aggregate


class GAT(LayerStack):
    """Graph Attention Network (Veličković et al., ICLR 2018).

    With v = dropout(h) W, each head sums v_j over a node i and its neighbours, weighted by the softmax of
    leaky_relu(aᵀ[v_i ‖ v_j]). The `heads` of a hidden layer share its `hidden_channels`, and elu follows.
    The last layer has one head. One dropout rate applies to each layer's input and to the attention.

    >>> GAT(8, 16, 3, heads=4)(torch.randn(4, 8), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([4, 3])
    """

    normalize = False

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        num_layers: int = 2,
        dropout: float = 0.6,
        *,
        heads: int = 8,
    ) -> None:
        super().__init__(in_channels, hidden_channels, out_channels, num_layers, dropout)
        check_count("heads", heads, 1)
        if hidden_channels % heads:
            raise ValueError(f"hidden_channels must be a multiple of heads ({heads}), got {hidden_channels}")
        shapes = [(heads, hidden_channels // heads)] * (num_layers - 1) + [(1, out_channels)]
        # For each head, the half of a that scores the target, and the half that scores the source.
        self.attention = nn.ParameterList(torch.empty(2, *shape) for shape in shapes)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for halves in self.attention:
            for half in halves.detach():
                nn.init.xavier_uniform_(half)

    def aggregate(self, layer: int, h: Tensor, graph: Graph) -> Tensor:
        values, scores = h.unflatten(1, self.attention[layer].shape[1:]), self._scores(layer, h, graph)
        return gated_aggregate(values, graph, *scores, gate="softmax", dropout=self._dropout_now).flatten(1)

    def activate(self, h: Tensor) -> Tensor:
        return nn.functional.elu_(h)

    def coefficients(self, x: Tensor | SparseFeatures, graph: Graph | Tensor) -> Tensor:
        """The heads' mean attention, (num_layers, E), aligned with the prepared graph's `edge_index`."""

        def attention(layer: int, h: Tensor, graph: Graph) -> Tensor:
            return gate_coefficients(graph, *self._scores(layer, h, graph), gate="softmax").mean(1)

        return self._read_layers(x, graph, attention)

    def _scores(self, layer: int, h: Tensor, graph: Graph) -> tuple[Tensor, Tensor]:
        """The targets' and the sources' scores."""
        halves = self.attention[layer]
        target_score, source_score = head_scores(h.unflatten(1, halves.shape[1:]), *halves.split(1))
        return target_score[: graph.num_targets], source_score

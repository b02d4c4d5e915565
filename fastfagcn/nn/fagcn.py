"""The FAGCN authors' model."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastfagcn.checks import check_count, check_number, check_probability
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.features import SparseFeatures, dropout_linear
from fastfagcn.nn.model_graph import check_prepared, prepared_once
from fastfagcn.ops.fa_aggregate import fa_aggregate
from fastfagcn.ops.fa_coefficients import fa_coefficients
from fastfagcn.ops.feature_dropout import feature_dropout

_GAIN = 1.414


class FAGCN(nn.Module):
    """Frequency Adaptation Graph Convolutional Network (Bo, Wang, Shi and Shen, AAAI 2021).

        h⁰ = relu(W₁ x)      hˡ_i = eps · h⁰_i + Σ_{j→i} tanh(gᵀ[h_i ‖ h_j] + bias) / √(d_i d_j) · h_j

    and the logits are W₂ hᴸ. One dropout rate applies to x, to h⁰ and to the edges. With `recompute`, a
    layer keeps only its input for the backward pass: one n × hidden tensor less, and one gather more.

    >>> model = FAGCN(8, 16, 3)
    >>> graph = model.prepare(torch.tensor([[0, 1], [1, 2]]), 4)
    >>> model(torch.randn(4, 8), graph).shape
    torch.Size([4, 3])
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        num_layers: int = 2,
        eps: float = 0.3,
        dropout: float = 0.5,
        *,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        check_count("in_channels", in_channels, 1)
        check_count("hidden_channels", hidden_channels, 1)
        check_count("out_channels", out_channels, 1)
        check_count("num_layers", num_layers, 1)
        check_number("eps", eps)
        check_probability("dropout", dropout)
        self.hidden_channels, self.num_layers = hidden_channels, num_layers
        self.eps, self.dropout, self.recompute = eps, dropout, recompute
        self.encoder = nn.Linear(in_channels, hidden_channels)
        self.gates = nn.ParameterList(torch.empty(2, hidden_channels) for _ in range(num_layers))
        self.biases = nn.ParameterList(torch.empty(1) for _ in range(num_layers))
        self.decoder = nn.Linear(hidden_channels, out_channels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for linear in (self.encoder, self.decoder):
            linear.reset_parameters()
            nn.init.xavier_normal_(linear.weight, _GAIN)
        bound = (2 * self.hidden_channels) ** -0.5
        for gate, bias in zip(self.gates, self.biases, strict=True):  # drawn as a Linear(2 · hidden, 1)
            nn.init.xavier_normal_(gate.detach().view(1, -1), _GAIN)
            nn.init.uniform_(bias, -bound, bound)

    def prepare(self, edge_index: Tensor, num_nodes: int) -> Graph:
        """The graph as this model wants it: undirected, with no duplicates or self loops, and normalised."""
        return Graph.undirected(edge_index, num_nodes).tune(self.hidden_channels, self.decoder.weight.dtype)

    def forward(self, x: Tensor | SparseFeatures, graph: Graph | Tensor) -> Tensor:
        """Logits (n, out_channels) from features (n, in_channels) and a prepared graph or an `edge_index`."""
        h = h0 = self.embed(x)
        graph = self._own_graph(graph, h.shape[0])
        for layer in range(self.num_layers):
            h = self.propagate(layer, h, h0, graph)
        return self.classify(h)

    def embed(self, x: Tensor | SparseFeatures) -> Tensor:
        """h⁰."""
        rate = self.dropout if self.training else 0.0
        return feature_dropout(dropout_linear(x, self.encoder, rate).relu_(), rate)

    def propagate(self, layer: int, h: Tensor, h0: Tensor, graph: Graph) -> Tensor:
        """One layer on any graph. `h` has a row for each node, and `h0` one for each target."""
        rate = self.dropout if self.training else 0.0
        arguments = (h, graph, self.gates[layer], self.biases[layer], h0, self.eps, rate)
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(fa_aggregate, *arguments, use_reentrant=False)
        return fa_aggregate(*arguments)

    def classify(self, h: Tensor) -> Tensor:
        return self.decoder(h)

    def coefficients(self, x: Tensor | SparseFeatures, graph: Graph | Tensor) -> Tensor:
        """The signed gates (num_layers, E), aligned with the prepared graph's `edge_index`."""
        h = h0 = self.embed(x)
        graph = self._own_graph(graph, h.shape[0])
        gates = []
        for layer in range(self.num_layers):
            if layer:
                h = self.propagate(layer - 1, h, h0, graph)
            gates.append(fa_coefficients(h, graph, self.gates[layer], self.biases[layer]))
        return torch.stack(gates)

    def _own_graph(self, graph: Graph | Tensor, num_nodes: int) -> Graph:
        if not isinstance(graph, Graph):
            return prepared_once(Graph.undirected, graph, num_nodes)
        check_prepared(graph, num_nodes, "FAGCN", graph.is_simple_undirected and graph.normalize is True)
        return graph

    def extra_repr(self) -> str:
        return f"eps={self.eps}, dropout={self.dropout}"

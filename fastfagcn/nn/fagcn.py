"""The FAGCN authors' model."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastfagcn.checks import check_number
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.features import SparseFeatures, dropout_linear
from fastfagcn.nn.layered import LayeredModel
from fastfagcn.ops.fa_aggregate import fa_aggregate
from fastfagcn.ops.fa_coefficients import fa_coefficients
from fastfagcn.ops.fa_stack import fa_stack
from fastfagcn.ops.feature_dropout import relu_dropout

_GAIN = 1.414


class FAGCN(LayeredModel):
    """Frequency Adaptation Graph Convolutional Network (Bo, Wang, Shi and Shen, AAAI 2021).

        h⁰ = relu(W₁ x)      hˡ_i = eps · h⁰_i + Σ_{j→i} tanh(gᵀ[h_i ‖ h_j] + bias) / √(d_i d_j) · h_j

    and the logits are W₂ hᴸ. One dropout rate applies to x, to h⁰ and to the edges. With `recompute`, a
    layer keeps only its input for the backward pass: one n × hidden tensor less, and one gather more.

    >>> model = FAGCN(8, 16, 3)
    >>> graph = model.prepare(torch.tensor([[0, 1], [1, 2]]), 4)
    >>> model(torch.randn(4, 8), graph).shape
    torch.Size([4, 3])
    """

    self_loops = False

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
        super().__init__(in_channels, hidden_channels, out_channels, num_layers, dropout)
        check_number("eps", eps)
        self.eps, self.recompute = eps, recompute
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

    def forward(self, x: Tensor | SparseFeatures, graph: Graph | Tensor) -> Tensor:
        """Logits (n, out_channels) from features (n, in_channels) and a prepared graph or an `edge_index`."""
        if (
            torch.compiler.is_compiling()
            or "propagate" in vars(self)
            or type(self).propagate is not _OWN_PROPAGATE
        ):
            return super().forward(x, graph)
        h0 = self.embed(x)
        graph = self._own_graph(graph, h0.shape[0])
        layers = [*self.gates], [*self.biases], self.eps, self._dropout_now
        return self.classify(fa_stack(h0, graph, *layers, recompute=self.recompute))

    def embed(self, x: Tensor | SparseFeatures) -> Tensor:
        rate = self._dropout_now
        return relu_dropout(dropout_linear(x, self.encoder, rate), rate)

    def propagate(self, layer: int, h: Tensor, h0: Tensor, graph: Graph) -> Tensor:
        arguments = (h, graph, self.gates[layer], self.biases[layer], h0, self.eps, self._dropout_now)
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(fa_aggregate, *arguments, use_reentrant=False)
        return fa_aggregate(*arguments)

    def classify(self, h: Tensor) -> Tensor:
        return self.decoder(h)

    def coefficients(self, x: Tensor | SparseFeatures, graph: Graph | Tensor) -> Tensor:
        """The signed gates (num_layers, E), aligned with the prepared graph's `edge_index`."""

        def gates(layer: int, h: Tensor, graph: Graph) -> Tensor:
            return fa_coefficients(h, graph, self.gates[layer], self.biases[layer])

        return self._read_layers(x, graph, gates)

    def extra_repr(self) -> str:
        return f"eps={self.eps}, dropout={self.dropout}"


_OWN_PROPAGATE = FAGCN.propagate  # A model with another one is run a layer at a time.

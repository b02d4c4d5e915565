"""A perceptron whose predictions spread by personalised PageRank."""

import torch
from torch import Tensor, nn

from fastfagcn.checks import check_probability
from fastfagcn.graph.graph import Graph
from fastfagcn.nn.features import SparseFeatures, dropout_linear
from fastfagcn.nn.layered import LayeredModel
from fastfagcn.ops.sparse_products import spmm


class APPNP(LayeredModel):
    """Approximate Personalised Propagation of Neural Predictions (Gasteiger et al., ICLR 2019).

        h⁰ = W₂ relu(W₁ x)      hˡ = (1 − alpha) Â hˡ⁻¹ + alpha · h⁰

    with Â as in GCN, and the logits are hᴸ. One dropout rate applies to both maps' inputs and to the edges.

    >>> APPNP(8, 16, 3)(torch.randn(4, 8), torch.tensor([[0, 1], [1, 2]])).shape
    torch.Size([4, 3])
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        num_layers: int = 10,
        dropout: float = 0.5,
        *,
        alpha: float = 0.1,
    ) -> None:
        super().__init__(in_channels, hidden_channels, out_channels, num_layers, dropout)
        check_probability("alpha", alpha)
        self.alpha = alpha
        self.encoder = nn.Linear(in_channels, hidden_channels)
        self.decoder = nn.Linear(hidden_channels, out_channels)

    def reset_parameters(self) -> None:
        self.encoder.reset_parameters()
        self.decoder.reset_parameters()

    def embed(self, x: Tensor | SparseFeatures) -> Tensor:
        hidden = dropout_linear(x, self.encoder, self._dropout_now).relu_()
        return dropout_linear(hidden, self.decoder, self._dropout_now)

    def propagate(self, layer: int, h: Tensor, h0: Tensor, graph: Graph) -> Tensor:
        return torch.lerp(spmm(h, graph, dropout=self._dropout_now), h0, self.alpha)

    @property
    def _gathered_channels(self) -> int:
        return self.out_channels

    def extra_repr(self) -> str:
        return f"num_layers={self.num_layers}, alpha={self.alpha}, dropout={self.dropout}"

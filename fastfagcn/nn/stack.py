"""The form that GCN, GAT and the perceptron share."""

from abc import abstractmethod
from itertools import pairwise

import torch
from torch import Tensor, nn

from fastfagcn.graph.graph import Graph
from fastfagcn.nn.features import SparseFeatures, dropout_linear
from fastfagcn.nn.layered import LayeredModel


class LayerStack(LayeredModel):
    """Layers of aggregate(dropout(h) W) + b, with an activation between them. The last gives the logits.

    `embed` applies the first W, and `propagate` ends with the next layer's. Each row is then multiplied
    once, as a target, however many samples or ranks read it as a source.
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        out_channels: int,
        num_layers: int = 2,
        dropout: float = 0.5,
    ) -> None:
        super().__init__(in_channels, hidden_channels, out_channels, num_layers, dropout)
        widths = [in_channels, *[hidden_channels] * (num_layers - 1), out_channels]
        self.linears = nn.ModuleList(nn.Linear(*sizes, bias=False) for sizes in pairwise(widths))
        self.biases = nn.ParameterList(torch.empty(width) for width in widths[1:])
        LayerStack.reset_parameters(self)  # A subclass has not made its own parameters yet.

    def reset_parameters(self) -> None:
        for weight in self.linears.parameters():
            nn.init.xavier_uniform_(weight)
        for bias in self.biases:
            nn.init.zeros_(bias)

    @abstractmethod
    def aggregate(self, layer: int, h: Tensor, graph: Graph) -> Tensor:
        """A row for each target, from a row for each node."""

    def activate(self, h: Tensor) -> Tensor:
        """It may overwrite `h`."""
        return h.relu_()

    def embed(self, x: Tensor | SparseFeatures) -> Tensor:
        return self._transform(0, x)

    def propagate(self, layer: int, h: Tensor, h0: Tensor, graph: Graph) -> Tensor:
        out = self.aggregate(layer, h, graph) + self.biases[layer].to(h.dtype)
        return out if layer == self.num_layers - 1 else self._transform(layer + 1, self.activate(out))

    def _transform(self, layer: int, h: Tensor | SparseFeatures) -> Tensor:
        linear = self.linears[layer]
        assert isinstance(linear, nn.Linear)
        return dropout_linear(h, linear, self._dropout_now)

"""Twelve models in the styles that public programs are written in. None of them knows this package.

Each is made as `MODELS[name](features, width, classes, dropout)` and called with `x` and `edge_index`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import degree, softmax

EPS = 0.3


class Network(nn.Module):
    """FAGCN's frame around any layer: every layer's result is added to a share of the encoded features."""

    def __init__(
        self,
        make: Callable[[int], nn.Module],
        depth: int,
        features: int,
        width: int,
        classes: int,
        rate: float,
    ) -> None:
        super().__init__()
        self.encoder, self.decoder, self.rate = nn.Linear(features, width), nn.Linear(width, classes), rate
        self.layers = nn.ModuleList(make(width) for _ in range(depth))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = self.encoder(functional.dropout(x, self.rate, self.training))
        x = encoded = functional.dropout(functional.relu(x), self.rate, self.training)
        for layer in self.layers:
            x = EPS * encoded + layer(x, edge_index)
        return self.decoder(x)


def symmetric_weights(edge_index: Tensor, x: Tensor) -> Tensor:
    row, col = edge_index
    roots = degree(col, x.size(0), dtype=x.dtype).clamp(min=1).pow(-0.5)
    return roots[row] * roots[col]


class Scored(pyg.MessagePassing):
    def __init__(self, width: int) -> None:
        super().__init__(aggr="add")
        self.gate = nn.Linear(2 * width, 1)


class GateInForward(Scored):
    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        pairs = torch.cat([x[edge_index[1]], x[edge_index[0]]], dim=1)
        weights = torch.tanh(self.gate(pairs)).squeeze() * symmetric_weights(edge_index, x)
        return self.propagate(edge_index, x=x, weights=weights)

    def message(self, x_j: Tensor, weights: Tensor) -> Tensor:
        return weights.view(-1, 1) * x_j


class GateInMessage(Scored):
    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x, weights=symmetric_weights(edge_index, x))

    def message(self, x_i: Tensor, x_j: Tensor, weights: Tensor) -> Tensor:
        return self.gate(torch.cat([x_i, x_j], dim=-1)).tanh() * weights[:, None] * x_j


class PlainIndexing(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(2 * width, 1)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        source, target = edge_index
        gates = self.gate(torch.cat((x[target], x[source]), 1)).tanh()
        messages = gates * symmetric_weights(edge_index, x).unsqueeze(1) * x[source]
        return torch.zeros_like(x).index_add_(0, target, messages)


class Polynomial(pyg.MessagePassing):
    """GPR-GNN's filter, which normalises the edges anew in every call."""

    def __init__(self, width: int, steps: int = 10) -> None:
        super().__init__(aggr="add")
        self.coefficients = nn.Parameter(torch.full((steps + 1,), 1 / steps))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        edge_index, weights = gcn_norm(edge_index, num_nodes=x.size(0), dtype=x.dtype)
        out = x * self.coefficients[0]
        for power in range(1, len(self.coefficients)):
            x = self.propagate(edge_index, x=x, weights=weights)
            out = out + self.coefficients[power] * x
        return out

    def message(self, x_j: Tensor, weights: Tensor) -> Tensor:
        return weights.view(-1, 1) * x_j


class AdditiveAttention(Scored):
    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, x=x)

    def message(self, x_i: Tensor, x_j: Tensor, index: Tensor, size_i: int) -> Tensor:
        scores = functional.leaky_relu(self.gate(torch.cat([x_i, x_j], dim=-1)), 0.2)
        return x_j * softmax(scores, index, num_nodes=size_i)


class SparseMatrix(nn.Module):
    """A low and a high pass by a `torch.sparse` matrix, which is made once for each `edge_index`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Linear(2 * width, width)
        self.edges: Any = None

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        if self.edges is not edge_index:
            weights, size = symmetric_weights(edge_index, x), (x.size(0), x.size(0))
            matrix = torch.sparse_coo_tensor(edge_index.flip(0), weights, size, check_invariants=False)
            self.edges, self.matrix = edge_index, matrix.coalesce()
        low = torch.sparse.mm(self.matrix, x)
        return self.mix(torch.cat([low, x - low], dim=1))


class LinkDecoder(nn.Module):
    """A graph autoencoder's score for each edge."""

    def __init__(self, features: int, width: int, classes: int, rate: float) -> None:
        super().__init__()
        self.encoder = nn.Linear(features, width)
        self.first, self.second = pyg.GCNConv(width, width), pyg.GCNConv(width, width)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        z = self.second(self.first(self.encoder(x), edge_index).relu(), edge_index)
        return (z[edge_index[0]] * z[edge_index[1]]).sum(-1)


FAGCNS: dict[str, Callable[..., nn.Module]] = {
    "gate in forward": partial(Network, GateInForward, 4),
    "gate in message": partial(Network, GateInMessage, 4),
    "plain indexing": partial(Network, PlainIndexing, 4),
}
MODELS: dict[str, Callable[..., nn.Module]] = FAGCNS | {
    "polynomial": partial(Network, Polynomial, 1),
    "additive attention": partial(Network, AdditiveAttention, 2),
    "sparse matrix": partial(Network, SparseMatrix, 2),
    "link decoder": LinkDecoder,
    "SAGEConv": partial(Network, lambda width: pyg.SAGEConv(width, width), 3),
    "GINConv": partial(Network, lambda width: pyg.GINConv(nn.Linear(width, width)), 3),
    "ChebConv": partial(Network, lambda width: pyg.ChebConv(width, width, K=3), 2),
    "MixHopConv": partial(Network, lambda width: pyg.MixHopConv(width, width // 4, [0, 1, 2, 3]), 2),
    "TransformerConv": partial(Network, lambda width: pyg.TransformerConv(width, width // 4, heads=4), 2),
}

"""The models as they are written without this package, starting from the weights of ours."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import FAConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import remove_self_loops, to_undirected

import fastfagcn as ff
from fastfagcn.ops.feature_dropout import dropout

from .graphs import Edges
from .layer_peers import HandWrittenLayer, load_gate
from .sparse_peers import PRODUCTS, SortedEdges


def simple_undirected(edges: Edges) -> Tensor:
    """Sorted by target."""
    return to_undirected(remove_self_loops(edges.edge_index)[0], num_nodes=edges.num_nodes).flip(0)


class PygFAGCN(nn.Module):
    """The graph is normalised once, for all layers and steps."""

    def __init__(self, ours: "ff.FAGCN", edges: Edges) -> None:
        super().__init__()
        self.encoder, self.decoder = copy.deepcopy(ours.encoder), copy.deepcopy(ours.decoder)
        self.dropout = ours.dropout
        self.convs = nn.ModuleList()
        for gate, bias in zip(ours.gates, ours.biases, strict=True):
            conv = FAConv(ours.hidden_channels, ours.eps, ours.dropout, normalize=False)
            load_gate(conv, gate)
            conv.att_r.bias = nn.Parameter(bias.detach().clone())
            self.convs.append(conv)
        self.edge_index, self.weights = gcn_norm(
            simple_undirected(edges), num_nodes=edges.num_nodes, add_self_loops=False
        )

    def forward(self, x: Tensor) -> Tensor:
        h = self.encoder(functional.dropout(x, self.dropout, self.training)).relu()
        h = h0 = functional.dropout(h, self.dropout, self.training)
        for conv in self.convs:
            h = conv(h, h0, self.edge_index, self.weights)
        return self.decoder(h)


class _OnSparseProducts(nn.Module):
    """A copy of our model's parameters and graph, for layers written on the bag or the vendor's SpMM.

    It drops features with our function, which on a CPU is several times as fast as torch's.
    """

    def __init__(self, ours: Any, edges: Edges, peer: str) -> None:
        super().__init__()
        self.model, graph = copy.deepcopy(ours), ours.prepare(edges.edge_index, edges.num_nodes)
        prepared = Edges(graph.edge_index, graph.num_nodes)
        self.products = PRODUCTS[peer](SortedEdges(prepared, graph.edge_weight))

    @property
    def rate(self) -> float:
        return self.model.dropout if self.training else 0.0


class HandWrittenFAGCN(_OnSparseProducts):
    def forward(self, x: Tensor) -> Tensor:
        model, rate = self.model, self.rate
        h = h0 = dropout(model.encoder(dropout(x, rate)).relu_(), rate)
        for gate, bias in zip(model.gates, model.biases, strict=True):
            h = HandWrittenLayer.apply(h, h0, gate, bias, model.eps, self.products, rate)
        return model.decoder(h)


class HandWrittenResidual(_OnSparseProducts):
    """`ResidualFAGCN` with its gate, and with no labels as input."""

    def forward(self, x: Tensor) -> Tensor:
        model, degrees = self.model, self.products.edges.offsets.diff()
        z = model.encoder(x) + model.degree_encoder(degrees.float().log1p().unsqueeze(1))
        z = dropout(z, self.rate)
        for block in model.blocks:
            gate = block.scaled_gate(), block.gate_bias
            update = HandWrittenLayer.apply(block.values(z), block.root(z), *gate, 1.0, self.products, 0.0)
            norm = block.running_mean[0], block.running_var[0], block.norm_weight, block.norm_bias
            z = z + dropout(functional.batch_norm(update, *norm, self.training).relu_(), self.rate)
        return model.decoder(z)


class DenseSATA(nn.Module):
    """GNN-SATA with n×n matrices, for our model's defaults on an undirected graph. UUᵀ is never formed."""

    def __init__(self, ours: "ff.SATA", edges: Edges) -> None:
        super().__init__()
        self.model = copy.deepcopy(ours)
        sources, targets = simple_undirected(edges)
        self.linked = torch.zeros(edges.num_nodes, edges.num_nodes, dtype=torch.bool, device=sources.device)
        self.linked[targets, sources] = True
        self.adjacency = self.linked.float()

    def forward(self, x: Tensor) -> Tensor:
        model = self.model
        u, z = model.encoder(functional.dropout(x, model.dropout, self.training)).chunk(2, dim=1)
        u = start = (u + model.attribute_bias).relu()
        weights = self.adjacency
        for depth, layer in enumerate(model.layers):
            unit = functional.normalize(u)
            if depth:
                points = torch.cat([unit, (2 * model.topology_weight) ** 0.5 * functional.normalize(z)], 1)
                scores = points @ points.T - 2 * model.topology_weight
                added = model.added_weight * (scores - model.threshold).relu()
                weights = torch.where(self.linked, scores.clamp(0, 1), added)
            scale = (weights.sum(1, keepdim=True) + model.loop_weight).rsqrt()
            mixed = layer(u)
            scaled = scale * torch.cat([mixed, z], 1)
            smoothed, z = (scale * torch.addmm(scaled, weights, scaled, beta=model.loop_weight)).chunk(
                2, dim=1
            )
            u = start - model.step_size * (unit @ (unit.T @ mixed * (2 / len(x))) - smoothed).relu()
        hidden = model.output_scale * torch.cat([functional.normalize(u), functional.normalize(z)], 1)
        return model.classifier(functional.dropout(hidden, model.dropout, self.training))

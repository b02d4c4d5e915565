"""GCN, GAT and APPNP from PyG's layers, starting from the weights of ours. Normalisation is cached."""

import copy

from torch import Tensor, nn
from torch.nn import functional
from torch_geometric import nn as pyg
from torch_geometric.utils import add_self_loops

from fastfagcn.nn.appnp import APPNP
from fastfagcn.nn.gat import GAT
from fastfagcn.nn.gcn import GCN

from .graphs import Edges
from .model_peers import simple_undirected


class _PygStack(nn.Module):
    def __init__(self, ours: GCN | GAT, edge_index: Tensor, convs: list[nn.Module]) -> None:
        super().__init__()
        self.convs = nn.ModuleList(convs).to(edge_index.device)
        self.edge_index, self.dropout, self.activate = edge_index, ours.dropout, ours.activate
        for conv, linear, bias in zip(convs, ours.linears, ours.biases, strict=True):
            conv.load_state_dict({"lin.weight": linear.weight, "bias": bias}, strict=False)

    def forward(self, h: Tensor) -> Tensor:
        for layer, conv in enumerate(self.convs):
            h = functional.dropout(self.activate(h) if layer else h, self.dropout, self.training)
            h = conv(h, self.edge_index)
        return h


def pyg_gcn(ours: GCN, edges: Edges) -> nn.Module:
    convs = [pyg.GCNConv(linear.in_features, linear.out_features, cached=True) for linear in ours.linears]
    return _PygStack(ours, simple_undirected(edges), convs)


def pyg_gat(ours: GAT, edges: Edges) -> nn.Module:
    convs = []
    for linear, (target, source) in zip(ours.linears, ours.attention, strict=True):
        heads, channels = target.shape
        conv = pyg.GATConv(linear.in_features, channels, heads, dropout=ours.dropout, add_self_loops=False)
        conv.load_state_dict({"att_dst": target[None], "att_src": source[None]}, strict=False)
        convs.append(conv)
    return _PygStack(ours, add_self_loops(simple_undirected(edges), num_nodes=edges.num_nodes)[0], convs)


class PygAPPNP(nn.Module):
    def __init__(self, ours: APPNP, edges: Edges) -> None:
        super().__init__()
        first, second = copy.deepcopy(ours.encoder), copy.deepcopy(ours.decoder)
        self.mlp = nn.Sequential(nn.Dropout(ours.dropout), first, nn.ReLU(), nn.Dropout(ours.dropout), second)
        self.conv = pyg.APPNP(ours.num_layers, ours.alpha, ours.dropout, cached=True)
        self.edge_index = simple_undirected(edges)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(self.mlp(x), self.edge_index)

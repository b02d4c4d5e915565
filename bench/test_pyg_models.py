"""What a whole PyG model gains from `accelerate`, when its layers are only a part of its work."""

import copy
from itertools import cycle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_geometric.nn import FAConv, global_mean_pool

import fastfagcn as ff

from .agreement import assert_same
from .cases import OURS, Case
from .graphs import BATCHES, generated_edges

FEATURES, CLASSES, LAYERS = 16, 2, 4


class ResidualNetwork(nn.Module):
    """Each block has a norm, an `FAConv` and a perceptron. With `batch`, it classifies whole graphs."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Linear(FEATURES, width), nn.Linear(width, CLASSES)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(LAYERS))
        self.convs = nn.ModuleList(FAConv(width) for _ in range(LAYERS))
        self.perceptrons = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(dropout)) for _ in range(LAYERS)
        )

    def forward(self, x, edge_index, batch):
        h = self.encoder(x)
        for norm, conv, perceptron in zip(self.norms, self.convs, self.perceptrons, strict=True):
            normed = norm(h)
            h = h + perceptron(conv(normed, normed, edge_index))
        return self.decoder(h if batch is None else global_mean_pool(h, batch))


def plan(scope):
    for graph in scope.graphs(standard=["minesweeper", "tolokers", "batch-of-32", "batch-of-1024"]):
        for width in scope.widths(standard=[64]):
            task = "graphs, new in each step" if graph in BATCHES else "nodes"
            yield Case("pyg-models", graph, width, dropout=0.2, detail=task), [OURS, "PyG"]


def _example(edges, num_graphs, device):
    """The model's arguments, and random labels. Graphs are pooled as equal runs of nodes."""
    nodes = edges.num_nodes
    batch = None if num_graphs is None else torch.arange(nodes, device=device) * num_graphs // nodes
    labels = torch.randint(CLASSES, (num_graphs or nodes,), device=device)
    return (torch.randn(nodes, FEATURES, device=device), edges.edge_index, batch), labels


@pytest.mark.plan.with_args(plan)
def test_pyg_model(case, peer, device, edges, measure):
    graphs = [edges]
    if case.graph in BATCHES:  # The cache has forgotten each graph by the time that it comes round again.
        seeds = range(ff.graph_cache.max_entries + 2)
        graphs = [generated_edges(case.graph, device, seed=seed) for seed in seeds]
    examples = [_example(graph, BATCHES.get(case.graph), device) for graph in graphs]
    model = original = ResidualNetwork(case.width, case.dropout).to(device).eval()
    if peer == OURS:
        model = ff.accelerate(copy.deepcopy(original))
        with torch.no_grad():
            assert_same(model(*examples[0][0]), original(*examples[0][0]))
    optimizer, stream = torch.optim.Adam(model.train().parameters(), fused=True), cycle(examples)

    def step():
        arguments, labels = next(stream)
        optimizer.zero_grad()
        functional.cross_entropy(model(*arguments), labels).backward()
        optimizer.step()

    measure(step)
    ff.graph_cache.clear()

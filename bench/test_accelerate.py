"""What `accelerate` gives a training step of models that were written without this package."""

import copy
import time
from itertools import cycle
from typing import Any

import pytest
import torch
from torch import nn
from torch.nn import functional

import fastfagcn as ff

from .agreement import assert_same
from .cases import OURS, Case
from .compiling import ONE_THREAD
from .graphs import BATCHES, generated_edges
from .user_models import EPS, FAGCNS, MODELS

WRITTEN, COMPILED, OUR_LAYERS = "as written", "as written, compiled", f"{OURS} layers"
RANDOM_FEATURES, CLASSES = 16, 8
# About 800 nodes in a step, and about 25.
STREAMS = {"accelerate-stream": "batch-of-32", "accelerate-tiny": "batch-of-1"}


def plan(scope):
    for graph in scope.graphs(standard=["minesweeper", "pubmed", "photo", "tolokers"]):
        for width in scope.widths(standard=[64]):
            for model in MODELS:
                peers = [OURS, *[OUR_LAYERS] * (model in FAGCNS), WRITTEN, COMPILED]
                peers += [] if scope.on_gpu else [COMPILED + ONE_THREAD]
                yield Case("accelerate", graph, width, dropout=0.5, detail=model), peers
    for group, graph in STREAMS.items():
        for width in scope.widths(standard=[64]) if not scope.own_graphs else ():
            for model in MODELS:
                yield Case(group, graph, width, dropout=0.5, detail=model), [OURS, WRITTEN]


class OnOurLayers(nn.Module):
    """A hand-written FAGCN's weights, in the layers of `ff.FAGCN` and on a graph that is prepared once."""

    def __init__(self, network, edge_index, num_nodes):
        super().__init__()
        self.network, self.graph = network, ff.Graph(edge_index, num_nodes, self_loops=False)

    def forward(self, x, _):
        network = self.network
        x = network.encoder(ff.dropout(x, network.rate, self.training))
        x = encoded = ff.dropout(x.relu(), network.rate, self.training)
        for layer in network.layers:
            x = ff.fa_aggregate(x, self.graph, layer.gate.weight.view(2, -1), layer.gate.bias, encoded, EPS)
        return network.decoder(x)


def _features(stored, count, device):
    if stored is None or not stored.num_features:
        return torch.randn(count, RANDOM_FEATURES, device=device)
    x = stored.x.toarray() if hasattr(stored.x, "toarray") else stored.x
    return torch.tensor(x, dtype=torch.float32, device=device)


def _loss(out, labels):
    """A link decoder scores the edges, and the other models the classes of each node."""
    return functional.softplus(-out).mean() if out.dim() == 1 else functional.cross_entropy(out, labels)


def _contender(peer, model, edges):
    if peer.startswith(COMPILED):
        torch.compiler.reset()
        return torch.compile(model, dynamic=False, options={"cpp.threads": 1} if ONE_THREAD in peer else None)
    if peer == OUR_LAYERS:
        return OnOurLayers(model, edges.edge_index, edges.num_nodes)
    return ff.accelerate(model) if peer == OURS else model


@pytest.mark.plan.with_args(plan)
def test_training_step(case, peer, device, edges, stored, measure, record_property):
    graphs = [edges]
    if case.graph in BATCHES:  # The cache has forgotten each graph by the time that it comes round again.
        seeds = range(ff.graph_cache.max_entries + 2)
        graphs = [generated_edges(case.graph, device, seed=seed) for seed in seeds]
    examples = [
        (_features(stored, count, device), graph.edge_index, torch.randint(CLASSES, (count,), device=device))
        for graph in graphs
        for count in [graph.num_nodes]
    ]
    original = MODELS[case.detail](examples[0][0].shape[1], case.width, CLASSES, case.dropout).to(device)
    model: Any = _contender(peer, copy.deepcopy(original), edges)
    optimizer, stream = torch.optim.Adam(model.parameters(), fused=True), cycle(examples)

    def step():
        x, edge_index, labels = next(stream)
        optimizer.zero_grad()
        _loss(model(x, edge_index), labels).backward()
        optimizer.step()

    if peer in (OURS, OUR_LAYERS):
        with torch.no_grad():
            start = time.perf_counter()
            answer = model.eval()(*examples[0][:2])
            record_property("seconds of the first call", time.perf_counter() - start)
            assert_same(answer, original.eval()(*examples[0][:2]))
    model.train()
    measure(step, warm_ups=len(examples) if len(examples) > 1 else None)
    ff.graph_cache.clear()

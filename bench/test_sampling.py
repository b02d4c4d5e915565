"""Two hops from a batch of seeds, on one core: drawing, relabelling and, for us, weighted graphs to run on.

PyG's samplers need extensions that are not on PyPI. The peer in plain torch has less to do than we have: it
draws with replacement, and stops at a relabelled edge list.
"""

from itertools import cycle

import pytest
import torch
from torch.nn.functional import pad

import fastfagcn as ff
from bench.agreement import WrongAnswer
from bench.cases import OURS, Case

BATCH_SIZE, FANOUT = 1024, (15, 10)
# Enough different batches that none finds its rows still in the cache.
BATCHES = 64
THREADED, TORCH = f"{OURS} on all threads", "torch, with replacement"


def plan(scope):
    # Sampling does not involve the GPU.
    for graph in scope.graphs(quick=["skewed"], standard=["arxiv-like", "products-like"], gpu=[]):
        yield Case("sampling", graph, detail="1024 seeds, fan-out 15,10"), [OURS, THREADED, TORCH]


class TorchSampler:
    def __init__(self, graph):
        self.offsets, self.neighbors = graph.incoming[:2]
        self.degrees = self.offsets.diff()
        self.positions = torch.empty_like(self.degrees, dtype=torch.int64)

    def sample(self, nodes):
        layers = []
        for most in FANOUT:
            degrees = self.degrees[nodes].long()
            counts = degrees.clamp(max=most)
            targets = torch.repeat_interleave(counts)
            slots = self.offsets[nodes][targets] + (torch.rand(len(targets)) * degrees[targets]).long()
            ids = torch.cat([nodes, self.neighbors[slots]])
            # Of the places where an id stands, the one written last numbers it. This needs no sort.
            places = torch.arange(len(ids))
            self.positions[ids] = places
            self.positions[nodes] = places[: len(nodes)]
            chosen = self.positions[ids]
            is_new = chosen == places
            sources = pad(is_new.cumsum(0), (1, 0))[chosen[len(nodes) :]]
            nodes = ids[is_new]
            layers.insert(0, torch.stack([sources, targets]))
        return nodes, layers


@pytest.mark.plan.with_args(plan)
def test_sampling(case, peer, edges, shared, measure, request):
    edge_index, num_nodes = edges.edge_index.cpu(), edges.num_nodes
    whole = shared("torch sampler", lambda: TorchSampler(ff.Graph.undirected(edge_index, num_nodes)))
    sampler = shared("sampler", lambda: ff.NeighborSampler(edge_index, num_nodes))
    batches = torch.randperm(num_nodes).split(BATCH_SIZE)
    batches = batches[: min(max(len(batches) - 1, 1), BATCHES)]
    if peer != THREADED:
        threads = torch.get_num_threads()
        request.addfinalizer(lambda: torch.set_num_threads(threads))
        torch.set_num_threads(1)

    def sample(seeds):
        return whole.sample(seeds) if peer == TORCH else sampler.sample(seeds, FANOUT)

    def as_lists(result):
        return result if peer == TORCH else (result.nodes, [graph.edge_index for graph in result.graphs])

    def check(result):
        nodes, layers = as_lists(result)
        for local, most in zip(layers, reversed(FANOUT), strict=True):
            counts = local[1].bincount()
            if not torch.equal(counts, whole.degrees[nodes[: len(counts)]].clamp(max=most).long()):
                raise WrongAnswer("a node has the wrong number of neighbours")
            for source, target in nodes[local[:, ::97]].t().tolist():
                if source not in whole.neighbors[whole.offsets[target] : whole.offsets[target + 1]]:
                    raise WrongAnswer(f"the graph has no edge from {source} to {target}")

    sampled = sum(local.shape[1] for seeds in batches for local in as_lists(sample(seeds))[1]) / len(batches)
    upcoming = cycle(batches)
    measure(lambda: sample(next(upcoming)), check=check, work=(sampled, "edges"), patience=5, on="cpu")

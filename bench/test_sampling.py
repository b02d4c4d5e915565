"""Two hops from a batch of seeds, on one core: drawing, relabelling and, for us, weighted graphs to run on.

PyG's samplers need extensions that are not on PyPI. Both peers have less to do than we have: they make no
weights and no transpose, and the one in plain torch draws with replacement.
"""

from collections.abc import Callable
from functools import partial
from itertools import cycle

import pytest
import torch
from torch.nn.functional import pad

import fastfagcn as ff

from .agreement import WrongAnswer
from .cases import OURS, Case

BATCH_SIZE, FANOUT = 1024, (15, 10)
# Enough different batches that none finds its rows still in the cache.
BATCHES = 64
THREADED, DGL, TORCH = f"{OURS} on all threads", "DGL", "torch, with replacement"


def plan(scope):
    # Sampling does not involve the GPU.
    for graph in scope.graphs(quick=["skewed"], standard=["arxiv-like", "products-like"], gpu=[]):
        yield Case("sampling", graph, detail="1024 seeds, fan-out 15,10"), [OURS, THREADED, DGL, TORCH]


class TorchSampler:
    def __init__(self, graph):
        self.offsets, self.neighbors = graph.incoming[:2]
        self.degrees = self.offsets.diff()
        self.positions = torch.empty_like(self.degrees, dtype=torch.int64)

    def sample(self, nodes):
        layers: list[torch.Tensor] = []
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


def dgl_sampler(whole):
    dgl = pytest.importorskip("dgl")
    offsets = whole.offsets.long()
    graph = dgl.graph(("csc", (offsets, whole.neighbors.long(), offsets[:0])))
    sampler = dgl.dataloading.NeighborSampler(FANOUT[::-1])

    def as_lists(result):
        nodes, _, blocks = result
        return nodes, [torch.stack(block.edges()) for block in blocks]

    return lambda seeds: sampler.sample_blocks(graph, seeds), as_lists


def lists_of_batch(batch):
    return batch.nodes, [graph.edge_index for graph in batch.graphs]


@pytest.mark.plan.with_args(plan)
def test_sampling(case, peer, edges, shared, measure, request):
    edge_index, num_nodes = edges.edge_index.cpu(), edges.num_nodes
    whole = shared("torch sampler", lambda: TorchSampler(ff.Graph.undirected(edge_index, num_nodes)))
    as_lists: Callable
    if peer == TORCH:
        sample, as_lists = whole.sample, tuple
    elif peer == DGL:
        sample, as_lists = dgl_sampler(whole)
    else:
        sampler = shared("sampler", lambda: ff.NeighborSampler(edge_index, num_nodes))
        sample, as_lists = partial(sampler.sample, fanout=FANOUT), lists_of_batch
    batches = torch.randperm(num_nodes).split(BATCH_SIZE)
    batches = batches[: min(max(len(batches) - 1, 1), BATCHES)]
    if peer != THREADED:
        threads = torch.get_num_threads()
        request.addfinalizer(lambda: torch.set_num_threads(threads))
        torch.set_num_threads(1)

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

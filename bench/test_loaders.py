"""`fastfagcn.loader` beside PyG's loaders, which run only with pyg-lib or torch-sparse installed.

Every step of an epoch is alike, so a few steps are timed in place of a whole epoch.
"""

import copy
from itertools import chain, repeat

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch_geometric import loader as pyg_loaders
from torch_geometric import typing as pyg_extras
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

import fastfagcn as ff
from fastfagcn import loader as our_loaders

from .agreement import WrongAnswer, assert_same
from .cases import OURS, Case

FEATURES, CLASSES, FANOUT = 100, 47, [15, 10]  # as for ogbn-products
# A link has two ends, and so has its negative. Either kind of batch therefore starts from 1,024 nodes.
BATCH_SIZES = {"nodes": 1024, "links": 256}
MOST_LINKS = 200_000
PYG, LOADER_ALONE, EXCLUDING = "PyG", f"{OURS}'s loader alone", f"{OURS} without the target edges"
TRIMMED = "trimmed"

pytestmark = pytest.mark.filterwarnings("ignore:Using 'NeighborSampler' without a 'pyg-lib'")


def plan_loader(scope):
    for graph in scope.graphs(standard=["pubmed", "photo", "arxiv-like", "products-like"], gpu=[]):
        yield Case("loader", graph, detail="nodes"), [OURS, PYG]
        yield Case("loader", graph, detail="links"), [OURS, EXCLUDING, PYG]


def plan_training(scope):
    for graph in scope.graphs(standard=["photo", "products-like"]):
        for width in scope.widths(standard=[64, 256]):
            case = Case("loader-training", graph, width, dropout=0.5)
            yield case, [OURS, LOADER_ALONE, f"{OURS}, {TRIMMED}", PYG]


@pytest.fixture
def data(edges, shared):
    def make():
        x, y = torch.rand(edges.num_nodes, FEATURES), torch.randint(CLASSES, (edges.num_nodes,))
        return Data(x=x, y=y, edge_index=edges.edge_index.cpu())

    return shared("data", make)


@pytest.fixture
def batches_of(peer, data, shared):
    """`batches_of("nodes")` or `batches_of("links")` is an endless stream of full batches."""
    if peer == PYG and not (pyg_extras.WITH_PYG_LIB or pyg_extras.WITH_TORCH_SPARSE):
        pytest.skip("PyG's loaders need pyg-lib or torch-sparse")
    loaders = pyg_loaders if peer == PYG else our_loaders
    sampler = shared(loaders, lambda: loaders.NeighborLoader(data, FANOUT).node_sampler)

    def stream(kind):
        count = data.num_nodes if kind == "nodes" else data.num_edges
        options = {"batch_size": min(BATCH_SIZES[kind], count), "shuffle": True, "drop_last": True}
        if kind == "nodes":
            loader = loaders.NeighborLoader(data, FANOUT, neighbor_sampler=sampler, **options)
        else:
            links = data.edge_index[:, torch.randint(count, (min(count, MOST_LINKS),))]
            options |= {"exclude_target_edges": True} if peer == EXCLUDING else {}
            loader = loaders.LinkNeighborLoader(
                data, FANOUT, links, neg_sampling="binary", neighbor_sampler=sampler, **options
            )
        return chain.from_iterable(repeat(loader))

    return stream


@pytest.mark.plan.with_args(plan_loader)
def test_loader(case, peer, data, batches_of, shared, measure):
    batches = batches_of(case.detail)
    degrees = shared("degrees", lambda: data.edge_index[1].bincount(minlength=data.num_nodes))

    def check(batch):
        assert_same(batch.x, data.x[batch.n_id])
        if not torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id]):
            raise WrongAnswer("an edge of the batch is not the edge of the graph that its id names")
        seeds = batch.batch_size if case.detail == "nodes" else int(batch.edge_label_index.max()) + 1
        counts = batch.edge_index[1].bincount(minlength=seeds)
        fanouts = torch.where(torch.arange(len(counts)) < seeds, *FANOUT)
        expected = degrees[batch.n_id[: len(counts)]].minimum(fanouts)
        if (counts > expected).any() or not (peer == EXCLUDING or torch.equal(counts, expected)):
            raise WrongAnswer("a node has the wrong number of neighbours")

    measure(lambda: next(batches), check=check, work=(1, "batches"), patience=5, on="cpu")


@pytest.mark.plan.with_args(plan_training)
def test_training(case, peer, device, batches_of, measure):
    batches = batches_of("nodes")
    model = original = GraphSAGE(FEATURES, case.width, len(FANOUT), CLASSES, case.dropout).to(device).eval()

    def logits(batch):
        counts = {}
        if peer.endswith(TRIMMED):
            counts = {f"{key}_per_hop": batch[key] for key in ("num_sampled_nodes", "num_sampled_edges")}
        return model(batch.x, batch.edge_index, **counts)[: batch.batch_size]

    if peer not in (PYG, LOADER_ALONE):
        model, batch = ff.accelerate(copy.deepcopy(original)), next(batches).to(device)
        with torch.no_grad():
            assert_same(logits(batch), original(batch.x, batch.edge_index)[: batch.batch_size])
    optimizer = torch.optim.Adam(model.train().parameters(), fused=True)

    def step():
        batch = next(batches).to(device)
        optimizer.zero_grad()
        cross_entropy(logits(batch), batch.y[: batch.batch_size]).backward()
        optimizer.step()

    measure(step, patience=5, warm_ups=3)
    ff.graph_cache.clear()

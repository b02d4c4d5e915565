from collections import Counter
from math import comb

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from torch_geometric import EdgeIndex

import fastfagcn as ff
from fastfagcn.reference.sparse import fa_aggregate as reference_layer
from fastfagcn.sampling import edge_lists as edge_list_module
from tests.graphs import AWKWARD, edge_lists, random_edges, star


def pairs_of(batch, layer=0):
    """A layer's edges as (source, target) in the whole graph's ids."""
    return list(map(tuple, batch.nodes[batch.graphs[layer].edge_index].t().tolist()))


def undirected_pairs(edge_index):
    return {pair for a, b in edge_index.t().tolist() if a != b for pair in ((a, b), (b, a))}


def contents(batch):
    return [batch.nodes.tolist(), *((g.edge_index.tolist(), g.edge_weight.tolist()) for g in batch.graphs)]


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_graph_is_made_simple_and_undirected(name, dtype):
    edge_index, nodes = AWKWARD[name]
    sampler = ff.NeighborSampler(edge_index.to(dtype).t().contiguous().t(), nodes)
    assert sorted(pairs_of(sampler.sample(torch.arange(nodes), [-1]))) == sorted(undirected_pairs(edge_index))
    assert (sampler.num_nodes, sampler.num_edges) == (nodes, len(undirected_pairs(edge_index)))


@settings(max_examples=60)
@given(edge_lists(), st.lists(st.sampled_from([-1, 1, 2, 5, 2**40]), min_size=1, max_size=3), st.data())
def test_samples_are_distinct_true_edges_with_rescaled_weights(graph, fanout, data):
    edge_index, nodes = graph
    seeds = data.draw(st.lists(st.integers(0, nodes - 1), unique=True))
    batch = ff.NeighborSampler(edge_index, nodes).sample(torch.tensor(seeds, dtype=torch.long), fanout)
    edges = undirected_pairs(edge_index)
    degree = Counter(target for _, target in edges)
    assert batch.seeds.tolist() == seeds
    assert len(set(batch.nodes.tolist())) == len(batch.nodes) == batch.graphs[0].num_nodes
    for layer, most in enumerate(reversed(fanout)):
        graph, pairs = batch.graphs[layer], pairs_of(batch, layer)
        targets = batch.nodes[: graph.num_targets].tolist()
        wanted = Counter({i: degree[i] if most < 0 else min(degree[i], most) for i in targets})
        assert set(pairs) <= edges and len(set(pairs)) == len(pairs)
        assert Counter(target for _, target in pairs) == wanted
        assert {*targets, *(source for source, _ in pairs)} == set(batch.nodes[: graph.num_nodes].tolist())
        weights = [degree[i] / wanted[i] / (degree[i] * degree[j]) ** 0.5 for j, i in pairs]
        assert graph.edge_weight.tolist() == pytest.approx(weights)
        plain = ff.Graph(graph.edge_index, graph.num_nodes, None, False, False, num_targets=len(targets))
        for side in ("incoming", "outgoing"):
            assert all(map(torch.equal, getattr(graph, side)[:3], getattr(plain, side)[:3]))


def test_the_mean_of_sampled_layers_converges_to_the_full_layer():
    edge_index, nodes = random_edges(40, 400)
    sampler, whole = ff.NeighborSampler(edge_index, nodes), ff.Graph.undirected(edge_index, nodes)
    h, gate = 1 + torch.randn(nodes, 4, dtype=torch.float64), torch.randn(2, 4, dtype=torch.float64)
    expected = reference_layer(h, whole.edge_index, whole.weights(h.dtype), nodes, gate)
    batches = (sampler.sample(torch.arange(nodes), [3], seed=seed) for seed in range(3200))
    samples = torch.stack([ff.fa_aggregate(h[batch.nodes], batch.graphs[0], gate) for batch in batches])
    few, many = ((samples[:count].mean(0) - expected).norm() / expected.norm() for count in (32, 3200))
    assert many < 0.02 and many < few / 5
    assert ((samples.mean(0) - expected).abs() < 5 * samples.std(0) / len(samples) ** 0.5).all()


@pytest.mark.parametrize("degree, fanout", [(6, 3), (7, 6), (130, 1)])
def test_every_subset_is_equally_likely_across_nodes_and_hops(degree, fanout):
    hubs = 3000
    leaves = hubs + torch.arange(degree)
    sampler = ff.NeighborSampler(torch.cartesian_prod(torch.arange(hubs), leaves).t(), hubs + degree)
    batch = sampler.sample(torch.arange(hubs), [fanout, fanout], seed=0)
    hops = [batch.nodes[g.edge_index[0, : hubs * fanout]].view(hubs, -1).sort().values for g in batch.graphs]
    counts = torch.cat(hops).unique(dim=0, return_counts=True)[1]
    assert len(counts) == comb(degree, fanout)
    assert chisquare(counts).pvalue > 1e-3
    assert (hops[0] == hops[1]).all(1).double().mean() < 2 / len(counts)


def test_a_sample_depends_on_the_seed_and_not_on_threads_or_passes(monkeypatch):
    edge_index, nodes = random_edges(40_000, 200_000)
    seeds, before, found = torch.arange(6000), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            sampler = ff.NeighborSampler(edge_index, nodes)
            found.append(contents(sampler.sample(seeds, [7, 3], seed=5)))
            monkeypatch.setattr(edge_list_module, "host_memory", lambda: 1 << 20)
            monkeypatch.setattr(edge_list_module, "_BLOCK_EDGES", 70_001)
    finally:
        torch.set_num_threads(before)
    assert found[0] == found[1] != contents(sampler.sample(seeds, [7, 3], seed=6))


def test_a_nodes_sample_does_not_depend_on_the_other_seeds():
    sampler = ff.NeighborSampler(*random_edges(50, 600))
    alone, together = (pairs_of(sampler.sample(torch.tensor(s), [4], seed=1)) for s in ([9], [2, 30, 9]))
    assert alone == together[-4:]


def test_torchs_generator_seeds_a_sample_by_default():
    sampler, mask = ff.NeighborSampler(*star(500)), torch.arange(501) == 0
    first, second = (contents(sampler.sample(mask, [5])) for _ in range(2))
    torch.manual_seed(0)
    assert contents(sampler.sample(torch.tensor([0]), [5])) == first != second


def test_pygs_index_types_are_read_as_plain_tensors():
    edge_index, nodes = random_edges(50, 200)
    plain, wrapped = (
        contents(ff.NeighborSampler(edges, nodes).sample(edges[0][:5], [3], seed=1))
        for edges in (edge_index, EdgeIndex(edge_index))
    )
    assert plain == wrapped


def test_the_sampler_keeps_nothing_of_its_arguments():
    (edge_index, nodes), seeds = star(3), torch.tensor([0], dtype=torch.int32)
    edge_index = edge_index.int()
    sampler = ff.NeighborSampler(edge_index, nodes)
    edge_index.fill_(10**9)
    batch = sampler.sample(seeds, [-1])
    seeds.fill_(2)
    assert batch.nodes.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "edge_index, nodes, error, message",
    [
        (torch.tensor([[0], [4]]), 4, IndexError, "edge_index holds 4"),
        (torch.tensor([[-1], [0]]), 4, IndexError, "edge_index holds -1"),
        (torch.tensor([[2**32], [1]]), 4, IndexError, "edge_index holds 4294967296"),
        (torch.tensor([[0], [0]]), 0, IndexError, "edge_index holds 0"),
        (torch.zeros(3, 2, dtype=torch.long), 4, ValueError, "transpose"),
        (torch.zeros(2, 1), 4, TypeError, "int64, int32"),
        (torch.tensor([[0], [1]]), 2**31, ValueError, "at most"),
    ],
)
def test_bad_graphs_are_refused(edge_index, nodes, error, message):
    with pytest.raises(error, match=message):
        ff.NeighborSampler(edge_index, nodes)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"seeds": torch.tensor([4])}, IndexError, "seeds holds 4"),
        ({"seeds": torch.tensor([-1])}, IndexError, "seeds holds -1"),
        ({"seeds": torch.tensor([0.0])}, TypeError, "seeds must be int64"),
        ({"seeds": torch.tensor([[0]])}, ValueError, "seeds must have shape"),
        ({"seeds": torch.tensor([True])}, ValueError, r"seeds must have shape \(4,\)"),
        ({"seeds": [0]}, TypeError, "seeds must be a tensor"),
        ({"fanout": 5}, TypeError, "fanout must list"),
        ({"fanout": []}, TypeError, "fanout must list"),
        ({"fanout": [0]}, ValueError, "fanout must list positive"),
        ({"fanout": [-2]}, ValueError, "fanout"),
        ({"fanout": [1.5]}, TypeError, "fanout"),
        ({"seed": -1}, ValueError, "seed"),
    ],
)
def test_bad_requests_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        ff.NeighborSampler(*star(3)).sample(**{"seeds": torch.tensor([0]), "fanout": [2], **arguments})


def test_a_sample_beyond_32_bits_is_refused_before_it_is_drawn():
    with pytest.raises(ValueError, match="2,500,000,000 edges; use a smaller batch"):
        ff.NeighborSampler(*star(50_000)).sample(torch.zeros(50_000, dtype=torch.long), [-1])


def test_the_model_refuses_a_batch_that_does_not_fit_it():
    sampler, net = ff.NeighborSampler(*star(3)), ff.SampledModel(ff.FAGCN(2, 4, 2))
    shallow, batch = (sampler.sample(torch.tensor([1]), fanout) for fanout in ([1], [1, 1]))
    with pytest.raises(ValueError, match="sampled for 1 layers, but the model has 2"):
        net(shallow, torch.ones(2, 2))
    for x in (None, torch.ones(9, 2)):
        with pytest.raises(ValueError, match="x must hold the features"):
            net(batch, x)
    with pytest.raises(TypeError, match="batch must be a MiniBatch, got Tensor"):
        net(torch.ones(2, 2), batch)
    with pytest.raises(TypeError, match=r"model must be a module with embed, .* got Linear"):
        ff.SampledModel(torch.nn.Linear(2, 2))

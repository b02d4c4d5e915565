"""`fastfagcn.loader` gives PyG's batches. Only the tests that run PyG's own loaders need torch-sparse."""

import copy
import inspect
import pickle
from collections import Counter
from itertools import combinations, product

import numpy as np
import pytest
import torch
import torch_geometric
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from torch_geometric import EdgeIndex
from torch_geometric import loader as pyg
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphSAGE
from torch_geometric.sampler import NegativeSampling, NumNeighbors
from torch_geometric.transforms import ToSparseTensor

import fastfagcn as ff
from fastfagcn.kernels.native import extension
from fastfagcn.loader import LinkNeighborLoader, NeighborLoader
from fastfagcn.sampling import edge_lists as edge_list_module
from fastfagcn.sampling import subgraphs
from tests.graphs import AWKWARD, both_ways, edge_lists, random_edges

needs_torch_sparse = pytest.mark.skipif(
    not torch_geometric.typing.WITH_TORCH_SPARSE, reason="PyG's own loaders need torch-sparse"
)
pytestmark = [
    pytest.mark.filterwarnings("ignore:Using 'NeighborSampler' without a 'pyg-lib'"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]
FANOUTS = st.lists(st.sampled_from([-1, 0, 1, 2, 5]), max_size=3)
HOP_COUNTS = {"num_sampled_nodes", "num_sampled_edges"}  # pyg-lib gives them, and torch-sparse does not
NEGATIVES = [
    None,
    "binary",
    {"mode": "binary", "amount": 0.3, "src_weight": torch.arange(37.0), "dst_weight": torch.arange(37.0) % 2},
    "triplet",
    NegativeSampling("triplet", 3, dst_weight=torch.arange(37.0) % 2),
]


def data_of(edge_index, nodes):
    edges = edge_index.shape[1]
    return Data(
        x=torch.randn(nodes, 3, dtype=torch.float64),
        y=torch.randint(4, (nodes,)),
        edge_index=edge_index,
        edge_attr=torch.randn(edges, 2),
        position=np.arange(nodes),
        name="a graph",
    )


@pytest.fixture
def data():
    return data_of(*AWKWARD["directed"])


def assert_is_part_of(data, batch):
    assert type(batch) is Data and batch.validate() and batch.name == data.name
    assert batch.n_id.dtype is batch.e_id.dtype is batch.edge_index.dtype is torch.int64
    assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id].long())
    assert torch.equal(batch.x, data.x[batch.n_id]) and torch.equal(batch.y, data.y[batch.n_id])
    assert torch.equal(batch.edge_attr, data.edge_attr[batch.e_id])
    assert torch.equal(batch.position, batch.n_id)


def assert_is_sample(data, batch, fanouts, replace, is_hidden=None):
    """Each hop gives the right number of edges to the nodes that the last one found, and to no others."""
    assert_is_part_of(data, batch)
    is_visible = torch.ones(data.num_edges, dtype=torch.bool) if is_hidden is None else ~is_hidden
    assert is_visible[batch.e_id].all()
    degrees = data.edge_index[1, is_visible].bincount(minlength=data.num_nodes)[batch.n_id]
    assert len(batch.num_sampled_nodes) == len(fanouts) + 1 == len(batch.num_sampled_edges) + 1
    found = torch.arange(batch.num_nodes).split(batch.num_sampled_nodes)
    hops = batch.edge_index.split(batch.num_sampled_edges, 1) if fanouts else []
    assert sum(batch.num_sampled_edges) == batch.num_edges
    for hop, (fanout, edges) in enumerate(zip(fanouts, hops, strict=True)):
        targets, new = found[hop : hop + 2]
        counts = degrees[targets]
        if fanout >= 0:
            counts = counts.sign() * fanout if replace else counts.clamp(max=fanout)
        assert torch.equal(edges[1], targets.repeat_interleave(counts))
        known = sum(batch.num_sampled_nodes[: hop + 1])
        assert set(edges[0, edges[0] >= known].tolist()) == set(new.tolist())
    later, seeds = batch.n_id[len(found[0]) :].tolist(), batch.n_id[found[0]].tolist()
    assert len(set(later) - set(seeds)) == len(later)
    if not replace:
        assert (
            len(set(zip(batch.edge_index[1].tolist(), batch.e_id.tolist(), strict=True))) == batch.num_edges
        )


def scored_pairs(batch):
    """In the ids of the whole graph, positive pairs first."""
    if "src_index" not in batch:
        return batch.n_id[batch.edge_label_index]
    negatives = batch.dst_neg_index.view(len(batch.src_index), -1)
    sources = torch.cat([batch.src_index, batch.src_index.repeat_interleave(negatives.shape[1])])
    return batch.n_id[torch.stack([sources, torch.cat([batch.dst_pos_index, negatives.flatten()])])]


def joins_any(edge_index, pairs):
    either_way = {*map(tuple, pairs.T.tolist()), *map(tuple, pairs.flip(0).T.tolist())}
    return torch.tensor([tuple(edge) in either_way for edge in edge_index.T.tolist()], dtype=torch.bool)


def assert_same_batch(batch, expected, but=()):
    assert set(batch.keys()) - set(but) == set(expected.keys()) - set(but)
    for key in set(expected.keys()) - set(but):
        assert type(batch[key]) is type(expected[key]), key
        if isinstance(expected[key], torch.Tensor):
            torch.testing.assert_close(batch[key], expected[key], rtol=0, atol=0, msg=key)
        else:
            assert batch[key] == expected[key], key


def epoch(loader, seed=0):
    torch.manual_seed(seed)
    return list(loader)


@given(edge_lists(), FANOUTS, st.booleans(), st.data())
def test_node_batches(graph, fanouts, replace, more):
    data = data_of(*graph)
    seeds = torch.tensor(more.draw(st.lists(st.integers(0, graph[1] - 1), max_size=8)), dtype=torch.long)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(edge_list_module, "_BLOCK_EDGES", 50)
        batches = list(NeighborLoader(data, fanouts, seeds, replace=replace, batch_size=5))
    assert [place for batch in batches for place in batch.input_id.tolist()] == list(range(len(seeds)))
    for batch in batches:
        assert_is_sample(data, batch, fanouts, replace)
        assert batch.batch_size == batch.num_sampled_nodes[0]
        assert torch.equal(batch.n_id[: batch.batch_size], seeds[batch.input_id])


@given(edge_lists(), FANOUTS, st.booleans(), st.booleans(), st.sampled_from([None, "binary", ("triplet", 2)]))
def test_link_batches(graph, fanouts, replace, excludes, negatives):
    data = data_of(*graph)
    pairs = torch.cat([data.edge_index[:, :5], random_edges(graph[1], 2)[0]], 1)
    options = {"replace": replace, "neg_sampling": negatives, "exclude_target_edges": excludes}
    for batch in LinkNeighborLoader(data, fanouts, pairs, batch_size=4, shuffle=True, **options):
        scored = scored_pairs(batch)
        assert torch.equal(scored[:, : len(batch.input_id)], pairs[:, batch.input_id])
        assert torch.equal(batch.n_id[: batch.num_sampled_nodes[0]], scored.unique())
        assert_is_sample(data, batch, fanouts, replace, joins_any(data.edge_index, scored) & excludes)


@settings(max_examples=40)
@given(edge_lists(), FANOUTS, st.booleans(), st.sampled_from([1, 1 << 20]))
def test_an_induced_subgraph_has_every_edge_among_its_nodes(graph, fanouts, excludes, block):
    data, pairs = data_of(*graph), random_edges(graph[1], 3)[0]
    options = {"batch_size": 3, "exclude_target_edges": excludes}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subgraphs, "_BLOCK_EDGES", block)
        (batch,) = epoch(LinkNeighborLoader(data, fanouts, pairs, subgraph_type="induced", **options))
    assert_is_part_of(data, batch)
    assert torch.equal(batch.n_id, epoch(LinkNeighborLoader(data, fanouts, pairs, **options))[0].n_id)
    is_inside = torch.isin(data.edge_index, batch.n_id).all(0) & ~(
        joins_any(data.edge_index, pairs) & excludes
    )
    assert torch.equal(batch.e_id.sort().values, is_inside.nonzero().squeeze(1))
    assert not HOP_COUNTS & set(batch.keys())


def test_a_bidirectional_subgraph_has_each_drawn_edge_both_ways(data):
    drawn, both = (
        epoch(NeighborLoader(data, [2, 2], subgraph_type=kind, batch_size=9))[0]
        for kind in ("directional", "bidirectional")
    )
    expected = torch.cat([drawn.edge_index, drawn.edge_index.flip(0)], 1).unique(dim=1)
    assert sorted(both.edge_index.T.tolist()) == expected.T.tolist() and not HOP_COUNTS & set(both.keys())


@pytest.mark.parametrize("name", [name for name in AWKWARD if name != "no nodes"])
@pytest.mark.parametrize("is_trimmed", [False, True])
def test_all_neighbours_give_the_outputs_of_the_whole_graph(name, is_trimmed):
    data, model = data_of(*AWKWARD[name]), GraphSAGE(3, 8, 3, 4).double()
    expected = model(data.x, data.edge_index)
    for batch in NeighborLoader(data, [-1, -1, -1], batch_size=7, shuffle=True):
        counts = {f"{key}_per_hop": batch[key] for key in HOP_COUNTS if is_trimmed}
        out = model(batch.x, batch.edge_index, **counts)[: batch.batch_size]
        torch.testing.assert_close(out, expected[batch.input_id])


def test_the_layerwise_inference_of_pyg_takes_the_loader(data):
    model = GraphSAGE(3, 8, 2).double().eval()
    out = model.inference(NeighborLoader(data, [-1], batch_size=8))
    torch.testing.assert_close(out, model(data.x, data.edge_index))


@pytest.mark.parametrize("replace, excludes", list(product([False, True], repeat=2)))
def test_every_set_of_neighbours_is_equally_likely(replace, excludes):
    """Each of many stars has six leaves. The links to score join each centre to its third leaf."""
    stars = 3000
    leaves = torch.arange(stars, 7 * stars)
    data = Data(edge_index=torch.stack([leaves, leaves % stars]), num_nodes=7 * stars)
    options = {"replace": replace, "exclude_target_edges": excludes, "batch_size": stars}
    (batch,) = LinkNeighborLoader(data, [2], data.edge_index[:, 2 * stars : 3 * stars].flip(0), **options)
    drawn, choices = (batch.e_id // stars).view(stars, 2), [0, 1, 3, 4, 5] if excludes else range(6)
    counts = Counter(map(tuple, (drawn if replace else drawn.sort().values).tolist()))
    assert set(counts) == set(product(choices, repeat=2) if replace else combinations(choices, 2))
    assert chisquare(list(counts.values())).pvalue > 1e-3


def test_a_repeated_seed_draws_anew():
    (batch,) = NeighborLoader(data_of(*AWKWARD["hubs"]), [5], [1, 1], batch_size=2)
    assert set(batch.e_id[:5].tolist()) != set(batch.e_id[5:].tolist())


@pytest.mark.parametrize("make", [NeighborLoader, LinkNeighborLoader])
def test_batches_follow_from_the_seed_and_not_from_the_threads(make):
    loader = make(data_of(*random_edges(4000, 80_000)), [15, 10], batch_size=2000, shuffle=True)
    threads, firsts = torch.get_num_threads(), []
    try:
        for seed, count in [(1, 1), (1, 3), (2, 1)]:
            torch.set_num_threads(count)
            torch.manual_seed(seed)
            firsts.append(next(iter(loader)))
    finally:
        torch.set_num_threads(threads)
    assert_same_batch(firsts[1], firsts[0])
    assert not torch.equal(firsts[0].e_id, firsts[2].e_id)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2},
        {"num_workers": 2, "filter_per_worker": False, "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "spawn"},
    ],
    ids=["forked", "persistent", "spawned"],
)
def test_workers_repeat_the_seed_and_not_each_other(options):
    data = data_of(*AWKWARD["hubs"])
    loader = NeighborLoader(data, [5, 2], [1] * 4, **options)
    forked = NeighborLoader(data, [5, 2], [1] * 4, num_workers=options["num_workers"])
    batches, again = epoch(loader), epoch(forked)
    if "multiprocessing_context" not in options:  # Spawning again would take seconds.
        batches += list(loader)
    loader._iterator = None  # Left to the garbage collector, each persistent worker takes 5 s to stop.
    for batch, same in zip(batches, again, strict=False):
        assert_same_batch(batch, same)
        assert_is_sample(data, batch, [5, 2], replace=False)
    assert len({tuple(batch.e_id.tolist()) for batch in batches}) == len(batches) >= 4


def test_link_workers_draw_their_own_negatives(data):
    pairs, options = (
        data.edge_index[:, [0] * 4],
        {"neg_sampling": ("binary", 5), "exclude_target_edges": True},
    )
    batches = list(LinkNeighborLoader(data, [-1], pairs, num_workers=2, **options))
    assert len({str(scored_pairs(batch)) for batch in batches}) == 4
    for batch in batches:
        assert_is_sample(data, batch, [-1], False, joins_any(data.edge_index, scored_pairs(batch)))


@pytest.mark.parametrize(
    "nodes, input_id",
    [
        (torch.tensor([5, 2]), [0, 1]),
        (torch.tensor([5, 2], dtype=torch.int32), [0, 1]),
        ([5, 2], [0, 1]),
        (np.array([5, 2], np.int16), [0, 1]),
        (torch.isin(torch.arange(37), torch.tensor([2, 5])), [2, 5]),
        (np.isin(np.arange(37), [2, 5]), [2, 5]),
    ],
)
def test_forms_of_input_nodes(data, nodes, input_id):
    (batch,) = NeighborLoader(data, NumNeighbors([2]), nodes, batch_size=9)
    assert sorted(batch.n_id[:2].tolist()) == [2, 5] and batch.input_id.tolist() == input_id


@pytest.mark.parametrize("form", [torch.Tensor.int, EdgeIndex, lambda edges: edges.T.contiguous().T])
def test_forms_of_edge_index(data, form):
    other = copy.copy(data).update({"edge_index": form(data.edge_index)})
    for make in (NeighborLoader, LinkNeighborLoader):
        batch, expected = (epoch(make(graph, [2, 2], batch_size=200))[0] for graph in (other, data))
        assert_same_batch(batch, expected)


def test_data_without_edges_or_nodes():
    assert [batch.n_id.tolist() for batch in NeighborLoader(Data(num_nodes=2), [3])] == [[0], [1]]
    assert list(NeighborLoader(data_of(*AWKWARD["no nodes"]), [3])) == []


def test_a_wrong_promise_of_order_does_no_harm(data):
    assert_is_sample(data, NeighborLoader(data, [3], is_sorted=True)([4, 5]), [3], replace=False)


def test_labels_and_negatives(data):
    labels, weights = torch.arange(200) % 3, torch.eye(37)
    (batch,) = LinkNeighborLoader(data, [1], edge_label=labels, batch_size=200)
    assert torch.equal(batch.edge_label, labels)
    negatives = NegativeSampling("binary", 0.5, weights[3], weights[4])
    (batch,) = LinkNeighborLoader(data, [1], edge_label=labels, neg_sampling=negatives, batch_size=200)
    assert batch.edge_label.tolist() == (labels + 1).tolist() + [0] * 100
    assert scored_pairs(batch)[:, 200:].tolist() == [[3] * 100, [4] * 100]
    (batch,) = LinkNeighborLoader(data, [1], neg_sampling_ratio=2, batch_size=200)
    torch.testing.assert_close(batch.edge_label, (torch.arange(600) < 200).float())
    for amount, shape in [(1, (200,)), (3, (200, 3))]:
        negatives = NegativeSampling("triplet", amount, dst_weight=weights[4])
        (batch,) = LinkNeighborLoader(data, [1], neg_sampling=negatives, batch_size=200)
        assert torch.equal(batch.n_id[batch.dst_neg_index], torch.full(shape, 4))


def test_transforms_and_later_edits_of_the_data(data):
    def drop_edges(subgraph):
        subgraph.row, subgraph.col, subgraph.edge = subgraph.row[:1], subgraph.col[:1], subgraph.edge[:1]
        return subgraph

    loader = NeighborLoader(data, [3], transform=Data.to_dict, transform_sampler_output=drop_edges)
    del loader.data.x
    loader.data.num_nodes, loader.data.z = 37, -torch.arange(37)
    batch = loader([0, 1])
    assert "x" not in batch and torch.equal(batch["z"], -batch["n_id"]) and len(batch["edge_attr"]) == 1


@pytest.mark.parametrize("make", [NeighborLoader, LinkNeighborLoader])
def test_large_features_are_copied_into_huge_pages(make, monkeypatch):
    advised, steps = [], []
    monkeypatch.setattr(extension, "advise_huge_pages", lambda start, size: advised.append(start))
    data = data_of(*random_edges(300, 900)).update({"x": torch.randn(300, 2, 2000)})
    transforms = {
        "transform_sampler_output": lambda subgraph: steps.append(subgraph.node.dim()) or subgraph,
        "transform": lambda batch: steps.append(batch.x.shape[1:]) or batch,
    }
    (batch,) = loader = make(data, [2], batch_size=900, shuffle=True, **transforms)
    assert advised == [batch.x.data_ptr()] and steps == [1, (2, 2000)]
    assert_is_sample(data, batch, [2], replace=False)
    data.x.requires_grad_()
    (batch,) = loader
    batch.x.sum().backward()
    assert data.x.grad[batch.n_id].eq(1).all()


def test_loaders_share_a_sampler_and_pickle():
    data = data_of(*both_ways(*random_edges(20, 50)))
    plain = LinkNeighborLoader(data, [-1], batch_size=100)
    hiding = LinkNeighborLoader(
        data, [-1], batch_size=100, neighbor_sampler=plain.link_sampler, exclude_target_edges=True
    )
    for loader, edges in [(plain, 100), (hiding, 0), (pickle.loads(pickle.dumps(hiding)), 0)]:
        assert [batch.num_edges for batch in loader] == [edges]


@pytest.mark.gpu
def test_data_on_a_gpu(data):
    del data.position
    on_gpu = copy.copy(data).to("cuda")
    for make in (NeighborLoader, LinkNeighborLoader):
        batch, expected = (epoch(make(graph, [2, 2], batch_size=200))[0] for graph in (on_gpu, data))
        assert batch.x.is_cuda and batch.edge_index.is_cuda and batch.edge_attr.is_cuda
        assert_same_batch(batch.cpu(), expected)


def test_a_batch_is_sorted_once_for_all_layers(data):
    convs = [ff.GCNConv(3, 3).double() for _ in range(3)]
    ff.graph_cache.clear()
    for batch in (loader := NeighborLoader(data, [3, 3, 3], batch_size=10)):
        h = batch.x
        for conv in convs:
            h = conv(h, batch.edge_index)
        h.sum().backward()
    assert ff.graph_cache.info().misses == len(loader)


@pytest.mark.parametrize("is_trimmed", [False, True])
def test_an_accelerated_model_sorts_each_list_of_edges_once(is_trimmed):
    data, original = data_of(*random_edges(5000, 100_000)), GraphSAGE(3, 64, 2, 4).double()
    model = ff.accelerate(copy.deepcopy(original))
    ff.graph_cache.clear()
    for batch in (loader := NeighborLoader(data, [15, 10], torch.arange(3000), batch_size=1000)):
        counts = {f"{key}_per_hop": batch[key] for key in HOP_COUNTS if is_trimmed}
        out = model(batch.x, batch.edge_index, **counts)[: batch.batch_size]
        torch.testing.assert_close(out, original(batch.x, batch.edge_index)[: batch.batch_size])
        out.sum().backward()
    assert ff.graph_cache.info().misses == len(loader) * (2 if is_trimmed else 1)


@pytest.mark.parametrize("ours", [NeighborLoader, LinkNeighborLoader])
def test_the_arguments_are_those_of_pyg(ours):
    found, expected = (
        [(one.name, one.default) for one in inspect.signature(loader).parameters.values()]
        for loader in (ours, getattr(pyg, ours.__name__))
    )
    assert [pair for pair in found if pair[0] != "exclude_target_edges"] == expected


def with_edges(**attributes):
    return {"data": Data(num_nodes=3, **attributes)}


@pytest.mark.parametrize(
    "make, options, error, message",
    [
        (NeighborLoader, {"data": HeteroData()}, NotImplementedError, "HeteroData"),
        (NeighborLoader, {"data": Data(), "input_nodes": [0]}, TypeError, "data.num_nodes"),
        (NeighborLoader, {"disjoint": True}, NotImplementedError, "disjoint"),
        (NeighborLoader, {"weight_attr": "w"}, NotImplementedError, "weight_attr"),
        (
            NeighborLoader,
            {"time_attr": "t", "input_time": [1]},
            NotImplementedError,
            "input_time and time_attr",
        ),
        (NeighborLoader, with_edges(adj_t=torch.eye(3).to_sparse()), NotImplementedError, "data.adj_t"),
        (NeighborLoader, with_edges(edge_index=torch.tensor([[0], [3]])), IndexError, "edge_index holds 3"),
        (NeighborLoader, with_edges(edge_index=torch.ones(2, 2)), TypeError, "edge_index must be int64"),
        (NeighborLoader, {"num_neighbors": 10}, TypeError, "num_neighbors must list"),
        (NeighborLoader, {"num_neighbors": [-2]}, ValueError, "num_neighbors must be at least -1"),
        (NeighborLoader, {"num_neighbors": [2.5]}, TypeError, "num_neighbors must be an integer"),
        (NeighborLoader, {"subgraph_type": "both"}, ValueError, "subgraph_type must be"),
        (NeighborLoader, {"input_nodes": [37]}, IndexError, "input_nodes holds 37"),
        (NeighborLoader, {"input_nodes": [-1]}, IndexError, "input_nodes holds -1"),
        (
            NeighborLoader,
            {"input_nodes": torch.ones(37, 2).bool()},
            ValueError,
            "input_nodes must have shape",
        ),
        (NeighborLoader, {"input_nodes": torch.ones(37)}, TypeError, "input_nodes must be int64"),
        (NeighborLoader, {"input_nodes": ("paper", None)}, TypeError, "input_nodes must be node ids"),
        (LinkNeighborLoader, {"data": HeteroData()}, NotImplementedError, "HeteroData"),
        (LinkNeighborLoader, {"edge_label_time": [1]}, NotImplementedError, "edge_label_time"),
        (LinkNeighborLoader, with_edges(), ValueError, "edge_label_index is needed"),
        (
            LinkNeighborLoader,
            {"edge_label_index": torch.tensor([[0], [37]])},
            IndexError,
            "label_index holds",
        ),
        (
            LinkNeighborLoader,
            {"edge_label_index": torch.ones(3, 2).long()},
            ValueError,
            "label_index must have",
        ),
        (LinkNeighborLoader, {"edge_label": torch.ones(3)}, ValueError, "edge_label must have length 200"),
        (LinkNeighborLoader, {"neg_sampling": ("binary", 1, torch.ones(3))}, ValueError, "src_weight must"),
        (LinkNeighborLoader, {"neighbor_sampler": 1, "exclude_target_edges": True}, ValueError, "must come"),
    ],
)
@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
def test_refusals(data, make, options, error, message):
    with pytest.raises(error, match=message):
        make(**{"data": data, "num_neighbors": [2], **options})


def test_a_sample_that_would_not_fit_is_refused(data):
    with pytest.raises(ValueError, match="use a smaller batch"):
        NeighborLoader(data, [2**40], replace=True)([0, 1])


def beside_pyg(make, data, *arguments, **options):
    """Our first batch and PyG's, from one seed. The edges come sorted, since PyG's sort is not stable."""
    loaders = (
        loader(data, *arguments, is_sorted=True, **options) for loader in (make, getattr(pyg, make.__name__))
    )
    return [epoch(loader)[0] for loader in loaders]


def sorted_by_target(data):
    order = data.edge_index[1].argsort()
    return data.update({"edge_index": data.edge_index[:, order], "edge_attr": data.edge_attr[order]})


@needs_torch_sparse
@pytest.mark.parametrize("kind", subgraphs.SUBGRAPH_TYPES)
@pytest.mark.parametrize("nodes", [None, torch.arange(37) % 3 == 0, torch.tensor([9, 4, 30])])
def test_node_batches_equal_those_of_pyg(data, kind, nodes):
    options = {"subgraph_type": kind, "batch_size": 5, "shuffle": True}
    assert_same_batch(
        *beside_pyg(NeighborLoader, sorted_by_target(data), [-1, -1], nodes, **options), HOP_COUNTS
    )


@needs_torch_sparse
@pytest.mark.parametrize("kind", subgraphs.SUBGRAPH_TYPES)
@pytest.mark.parametrize("negatives", NEGATIVES)
@pytest.mark.parametrize("labels", [None, torch.arange(200) % 3, torch.rand(200, 2)])
def test_link_batches_equal_those_of_pyg(data, kind, negatives, labels):
    if negatives is not None and NegativeSampling.cast(negatives).is_triplet():
        labels = None
    options = {"subgraph_type": kind, "edge_label": labels, "neg_sampling": negatives, "shuffle": True}
    batches = beside_pyg(LinkNeighborLoader, sorted_by_target(data), [-1, -1], batch_size=4, **options)
    assert_same_batch(*batches, HOP_COUNTS)


@needs_torch_sparse
@pytest.mark.parametrize("replace", [False, True])
def test_pyg_draws_as_many_neighbours(data, replace):
    ours, theirs = beside_pyg(NeighborLoader, sorted_by_target(data), [5], replace=replace, batch_size=37)
    assert torch.equal(ours.edge_index[1], theirs.edge_index[1])


@needs_torch_sparse
def test_a_sparse_tensor_gives_sparse_tensors(data):
    data = ToSparseTensor(attr="edge_attr")(data)
    ours, theirs = beside_pyg(NeighborLoader, data, [-1, -1], batch_size=5)
    assert_same_batch(ours, theirs, HOP_COUNTS)
    assert isinstance(ours.adj_t, torch_geometric.typing.SparseTensor)

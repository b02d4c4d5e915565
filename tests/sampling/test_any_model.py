"""Every model, on undirected, directed and weighted graphs, against one call on the whole graph."""

from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastfagcn as ff
from fastfagcn.sampling import edge_lists as edge_list_module
from fastfagcn.sampling import layerwise
from tests.graphs import AWKWARD, edge_lists, random_edges, star
from tests.stepped_models import (
    CLASSES,
    FEATURES,
    FORMS,
    LAYERS,
    MODELS,
    assert_same_gradients,
    make_model,
    sampler_for,
    weights_for,
    whole_graph,
)
from tests.tolerance import assert_matches


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", MODELS)
def test_all_neighbours_give_the_whole_graphs_outputs_and_gradients(name, form, device, monkeypatch):
    monkeypatch.setattr(layerwise, "BLOCK_VALUES", 16 * 20)  # so that there are many blocks, and hubs
    model, seeds = make_model(name).to(device), torch.tensor([3, 0, 1, 3])
    for edge_index, nodes in (graph for graph in AWKWARD.values() if graph[1]):
        x, sampler = torch.randn(nodes, FEATURES).double(), sampler_for(model, edge_index, nodes, form)
        whole = whole_graph(model, edge_index, nodes, form)
        expected = model(x.to(device), whole.to(device))
        assert sampler.num_edges == whole.num_edges
        assert_matches(ff.layerwise_logits(model, x, sampler), expected)
        assert_matches(ff.layerwise_logits(model, x, sampler, seeds), expected[seeds])
        for most in (-1, 10**6):
            options = {"batch_size": 4, "fanout": [most] * LAYERS, "shuffle": False, "device": device}
            [batch] = ff.NeighborLoader(sampler, x, seeds, **options)
            out = ff.SampledModel(model)(batch)
            assert_matches(out, expected[seeds])
        grad = torch.randn_like(out)
        assert_same_gradients(model, (out, grad), (expected[seeds], grad))


@pytest.mark.parametrize("name", MODELS)
def test_no_nodes_give_no_logits(name):
    model, x, none = make_model(name), torch.randn(4, FEATURES).double(), torch.arange(0)
    sampler = sampler_for(model, *star(3), "weighted")
    assert ff.layerwise_logits(model, x, sampler, none).shape == (0, CLASSES)
    assert ff.SampledModel(model)(sampler.sample(none, [2] * LAYERS), x[:0]).shape == (0, CLASSES)


def weighted_edges(nodes, graph):
    weights = graph.weights(torch.float64).tolist()
    return [
        (*ends, weight) for ends, weight in zip(nodes[graph.edge_index].t().tolist(), weights, strict=True)
    ]


@settings(max_examples=60)
@given(
    edge_lists(),
    st.booleans(),
    st.sampled_from([True, False, "mean"]),
    st.sampled_from([None, True, False]),
    st.sampled_from([1, 3]),
)
def test_drawn_edges_are_rescaled_and_loops_are_not(graph, self_loops, normalize, rescale, most):
    (edge_index, nodes), options = graph, {"self_loops": self_loops, "normalize": normalize}
    weights, ids = weights_for(edge_index, "weighted"), torch.arange(graph[1])
    with pytest.MonkeyPatch.context() as patch:  # several blocks, and several passes over them
        patch.setattr(edge_list_module, "_BLOCK_EDGES", 50)
        patch.setattr(edge_list_module, "host_memory", lambda: 400)
        sampler = ff.NeighborSampler(edge_index, nodes, weights, directed=True, rescale=rescale, **options)
    batch = sampler.sample(ids.flip(0), [most])
    whole = weighted_edges(ids, ff.Graph(edge_index, nodes, weights, **options))
    drawn = weighted_edges(batch.nodes, batch.graphs[0])
    degree = Counter(i for j, i, _ in whole if i != j or not self_loops)
    assert Counter(i for _, i, _ in drawn) == +Counter(
        {i: min(degree[i], most) + self_loops for i in range(nodes)}
    )
    for j, i, weight in drawn:
        is_rescaled = (normalize if rescale is None else rescale) and (i != j or not self_loops)
        boost = max(degree[i] / most, 1) if is_rescaled else 1
        whole.remove((j, i, pytest.approx(weight / boost, rel=1e-12)))


def test_sampled_attention_sums_to_one():
    model, (edge_index, nodes) = make_model("gat"), random_edges(40, 600)
    x, seeds = torch.ones(nodes, FEATURES).double(), torch.arange(9)  # Any mean of equal rows is the same.
    batch = sampler_for(model, edge_index, nodes, "undirected").sample(seeds, [2] * LAYERS)
    assert_matches(ff.SampledModel(model)(batch, x[batch.nodes]), model(x, edge_index)[seeds])


def test_a_changed_layer_of_fagcn_gets_a_hub_whole(monkeypatch):
    class Rectified(ff.FAGCN):
        def propagate(self, *arguments):
            return super().propagate(*arguments).relu()

    monkeypatch.setattr(layerwise, "BLOCK_VALUES", 16 * 5)
    model, x = Rectified(FEATURES, 8, CLASSES).double().eval(), torch.randn(41, FEATURES).double()
    assert_matches(ff.layerwise_logits(model, x, ff.NeighborSampler(*star(40))), model(x, star(40)[0]))


@pytest.mark.parametrize("name, advice", [("gcn", "True, normalize=True"), ("gat", "True, normalize=False")])
def test_a_sampler_of_other_conventions_is_refused(name, advice):
    model, x, sampler = make_model(name), torch.ones(4, FEATURES).double(), ff.NeighborSampler(*star(3))
    with pytest.raises(ValueError, match=f"make it with self_loops={advice}"):
        ff.layerwise_logits(model, x, sampler)
    with pytest.raises(ValueError, match=f"make it with self_loops={advice}"):
        ff.SampledModel(model)(sampler.sample(torch.arange(4), [1] * LAYERS), x)


def test_a_layer_that_returns_a_row_for_every_source_is_refused():
    model, x = make_model("own"), torch.ones(4, FEATURES).double()
    model.propagate, sampler = lambda layer, h, h0, graph: h, sampler_for(model, *star(3), "directed")
    with pytest.raises(ValueError, match=r"result of model\.propagate"):
        ff.layerwise_logits(model, x, sampler)
    with pytest.raises(ValueError, match=r"result of model\.propagate"):
        ff.SampledModel(model)(sampler.sample(torch.tensor([0]), [-1] * LAYERS), x)


@pytest.mark.parametrize(
    "weights, directed, message",
    [
        (torch.ones(6), False, "needs directed=True"),
        (torch.ones(5), True, r"edge_weight must have shape \(6,\)"),
        (-torch.ones(6), True, "edge_weight must be 0 or more"),
        (torch.full((6,), torch.nan), True, "holds nan"),
        (torch.ones(6, requires_grad=True), True, "gets no gradient"),
    ],
)
def test_bad_weights_are_refused(weights, directed, message):
    with pytest.raises(ValueError, match=message):
        ff.NeighborSampler(*star(3), weights, directed=directed)

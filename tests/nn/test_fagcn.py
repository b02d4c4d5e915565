import pytest
import torch

import fastfagcn as ff
from fastfagcn.nn.features import dropout_linear
from tests.graphs import AWKWARD
from tests.tolerance import assert_matches

EDGE_INDEX, NODES = AWKWARD["directed"]


def dense_fagcn(model, x):
    linked = torch.zeros(NODES, NODES, dtype=torch.bool, device=x.device)
    linked[tuple(EDGE_INDEX)] = True
    linked = (linked | linked.t()).fill_diagonal_(False).double()
    degrees = linked.sum(1).clamp(min=1)
    h = h0 = model.encoder(x).relu()
    for gate, bias in zip(model.gates, model.biases, strict=True):
        signs = torch.tanh((h @ gate[0])[:, None] + (h @ gate[1])[None, :] + bias)
        h = model.eps * h0 + (signs * linked / torch.outer(degrees, degrees).sqrt()) @ h
    return model.decoder(h)


@pytest.fixture
def model(device):
    return ff.FAGCN(10, 8, 3, num_layers=3).to(device, torch.float64).eval()


@pytest.fixture
def x(device):
    return torch.randn(NODES, 10, dtype=torch.float64, device=device).relu()


@pytest.mark.parametrize("form", ["dense", "coo", "csr", "prepared"])
def test_agrees_with_the_dense_model(model, x, device, form):
    forms = {"dense": x, "coo": x.to_sparse(), "csr": x.to_sparse_csr()}
    features = forms.get(form) if form in forms else ff.SparseFeatures(x.cpu().to_sparse()).to(device)
    outs = model(features, EDGE_INDEX.to(device)), dense_fagcn(model, x)
    assert_matches(*outs)
    gradients = [torch.autograd.grad(out.square().sum(), model.parameters()) for out in outs]
    for got, wanted in zip(*gradients, strict=True):
        assert_matches(got, wanted)


def test_recomputing_changes_no_gradient(model, x, device):
    graph, gradients = model.train().prepare(EDGE_INDEX.to(device), NODES), []
    for model.recompute in (False, True):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(model(x, graph).square().sum(), model.parameters()))
    assert all(map(torch.equal, *gradients))


def test_coefficients_are_those_of_each_layer(model, x, device):
    graph = model.prepare(EDGE_INDEX.to(device), NODES)
    h = h0 = model.embed(x)
    for signs in model.coefficients(x, graph):
        h = model.eps * h0 + ff.spmm(h, graph.with_weights(signs * graph.weights(torch.float64)))
    assert_matches(model.classify(h), model(x, graph))


def test_dropout_on_sparse_features_is_unbiased(model, x):
    features = ff.SparseFeatures(x.to_sparse())
    mean = torch.stack([dropout_linear(features, model.encoder, 0.5) for _ in range(1000)]).mean(0)
    assert 0 < (mean - model.encoder(x)).norm() < 0.06 * mean.norm()


def test_compiles_and_transforms(model, x, device):
    edge_index = EDGE_INDEX.to(device)
    graph, features = model.prepare(edge_index, NODES), ff.SparseFeatures(x.to_sparse())
    assert_matches(
        torch.compile(model, fullgraph=True, backend="aot_eager")(features, graph), model(x, graph)
    )
    assert_matches(torch.compile(model, backend="aot_eager")(x, edge_index), model(x, graph))
    gradient = torch.func.grad(lambda x, edges: model(x, edges).sum())(x, edge_index)
    assert_matches(gradient, torch.autograd.grad(model(x.requires_grad_(), graph).sum(), x)[0])


def test_an_edge_index_is_prepared_once_and_never_stale(model, x, device):
    edge_index = EDGE_INDEX.to(device, copy=True)
    ff.graph_cache.clear()
    assert torch.equal(model(x, edge_index), model(x, edge_index))
    assert ff.graph_cache.info()[:2] == (1, 1)
    edge_index.data[0] = edge_index[0].flip(0)
    assert torch.equal(model(x, edge_index), model(x, model.prepare(edge_index, NODES)))


def test_bad_arguments():
    model, x = ff.FAGCN(10, 8, 3), torch.randn(NODES, 10)
    graph = model.prepare(EDGE_INDEX, NODES)
    for other in (ff.Graph(EDGE_INDEX, NODES), graph.with_weights(graph.edge_weight)):
        with pytest.raises(ValueError, match=r"model\.prepare"):
            model(x, other)
    with pytest.raises(ValueError, match="x has 5 rows"):
        model(x[:5], graph)
    with pytest.raises(ValueError, match=r"x must have shape \(n, 10\)"):
        model(x[:, :5], graph)
    with pytest.raises(TypeError, match="float64, but the layer has"):
        model(x.double(), graph)
    with pytest.raises(IndexError, match="matrix has an index outside"):
        ff.SparseFeatures(torch.sparse_coo_tensor([[0], [12]], [1.0], (NODES, 10), check_invariants=False))
    with pytest.raises(ValueError, match="dropout"):
        ff.FAGCN(10, 8, 3, dropout=2)

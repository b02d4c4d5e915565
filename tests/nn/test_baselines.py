"""GCN, GAT, APPNP and the perceptron, against PyG's layers on the same weights."""

import pytest
import torch
from torch.nn import functional
from torch_geometric import nn as pyg
from torch_geometric.utils import remove_self_loops, to_undirected

import fastfagcn as ff
from fastfagcn.nn.appnp import APPNP
from fastfagcn.nn.gat import GAT
from fastfagcn.nn.gcn import GCN
from fastfagcn.nn.mlp import MLP
from tests.graphs import AWKWARD
from tests.tolerance import assert_matches

EDGE_INDEX, NODES = AWKWARD["directed"]
every_model = pytest.mark.parametrize("model_type", [GCN, GAT, APPNP, MLP])


def make(model_type, device="cpu", layers=3):
    model = model_type(10, 16, 3, layers).to(device, torch.float64).eval()
    with torch.no_grad():  # The biases start at 0, which would hide a misplaced one.
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def features(device="cpu", nodes=NODES):
    return torch.randn(nodes, 10, dtype=torch.float64, device=device).relu()


def pyg_layer(model, layer, h, edge_index, **options):
    weight, bias = model.linears[layer].weight, model.biases[layer]
    weights, conv = {"lin.weight": weight, "bias": bias}, pyg.GCNConv(*weight.shape[::-1])
    if isinstance(model, MLP):
        return functional.linear(h, weight, bias)
    if isinstance(model, GAT):
        target, source = model.attention[layer][:, None]
        conv = pyg.GATConv(weight.shape[1], target.shape[2], heads=target.shape[1])
        weights |= {"att_dst": target, "att_src": source}
    return torch.func.functional_call(conv, weights, (h, edge_index), options, strict=True)


def pyg_model(model, h, edge_index):
    if isinstance(model, APPNP):
        return pyg.APPNP(model.num_layers, model.alpha)(model.decoder(model.encoder(h).relu()), edge_index)
    activation = functional.elu if isinstance(model, GAT) else functional.relu
    for layer in range(model.num_layers):
        h = pyg_layer(model, layer, activation(h) if layer else h, edge_index)
    return h


def assert_same_with_gradients(model, *outs):
    assert_matches(*outs)
    gradients = [torch.autograd.grad(out.square().sum(), list(model.parameters())) for out in outs]
    for got, wanted in zip(*gradients, strict=True):
        assert_matches(got, wanted)


@every_model
@pytest.mark.parametrize("form, layers", [("dense", 1), ("dense", 3), ("coo", 2), ("prepared", 2)])
def test_agrees_with_pyg_on_the_undirected_graph(model_type, form, layers, device):
    model, x, edge_index = make(model_type, device, layers), features(device), EDGE_INDEX.to(device)
    given = {"dense": x, "coo": x.to_sparse(), "prepared": ff.SparseFeatures(x.to_sparse())}[form]
    graph = model.prepare(edge_index, NODES) if form == "prepared" else edge_index
    simple = to_undirected(remove_self_loops(edge_index)[0], num_nodes=NODES)
    assert_same_with_gradients(model, model(given, graph), pyg_model(model, x, simple))


@every_model
def test_a_directed_graph_that_the_caller_prepared_stays_directed(model_type):
    model, x = make(model_type), features()
    graph = ff.Graph(EDGE_INDEX, NODES, normalize=model.normalize)
    assert_same_with_gradients(model, model(x, graph), pyg_model(model, x, EDGE_INDEX))


@every_model
@pytest.mark.parametrize("layer", [0, 2])
def test_a_layer_runs_on_a_graph_whose_first_nodes_are_the_targets(model_type, layer):
    model, targets = make(model_type), NODES // 3
    whole = model.prepare(EDGE_INDEX, NODES)
    is_kept = whole.edge_index[1] < targets
    weights = whole.weights(torch.float64)[is_kept]
    part = ff.Graph(whole.edge_index[:, is_kept], NODES, weights, False, False, num_targets=targets)
    h = h0 = model.embed(features())
    for earlier in range(layer):
        h = model.propagate(earlier, h, h0, whole)
    expected = model.propagate(layer, h, h0, whole)[:targets]
    assert_matches(model.propagate(layer, h, h0[:targets], part), expected)


def test_gats_coefficients_are_pygs_attention():
    model, h = make(GAT, layers=2), features()
    graph = model.prepare(EDGE_INDEX, NODES)
    for layer, got in enumerate(model.coefficients(h, graph)):
        h, (edges, attention) = pyg_layer(model, layer, h, graph.edge_index, return_attention_weights=True)
        assert torch.equal(edges, graph.edge_index)
        assert_matches(got, attention.mean(1))
        h = functional.elu(h)


@every_model
def test_dropout_acts_only_in_training(model_type):
    model, x = make(model_type), features()
    assert torch.equal(model(x, EDGE_INDEX), model(x, EDGE_INDEX))
    assert not torch.equal(model.train()(x, EDGE_INDEX), model(x, EDGE_INDEX))


@every_model
@pytest.mark.parametrize("nodes", [0, 4])
def test_a_graph_may_have_no_edges(model_type, nodes):
    assert make(model_type)(features(nodes=nodes), EDGE_INDEX[:, :0]).shape == (nodes, 3)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: GAT(4, 10, 2, heads=4), "multiple of heads"),
        (lambda: APPNP(4, 8, 2, alpha=1.5), "alpha must be between"),
        (lambda: GCN(4, 8, 2, num_layers=0), "num_layers must be at least 1"),
        (lambda: make(GAT)(features(), make(GCN).prepare(EDGE_INDEX, NODES)), "other conventions than GAT's"),
        (lambda: make(GCN)(features(), ff.Graph.undirected(EDGE_INDEX, NODES)), "conventions than GCN's"),
        (lambda: make(MLP)(features(nodes=3), ff.Graph(EDGE_INDEX, NODES)), "x has 3 rows"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

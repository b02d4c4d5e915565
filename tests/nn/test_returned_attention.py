"""Returned attention is the tensor that the output was made from, so it gets PyG's gradient."""

import pytest
import torch

from tests.drop_in_cases import ignores_sparse_warnings, twins, weights_for
from tests.fa_conv_cases import NODES, WIDTH, assert_all_match, both_paths, features, small_case
from tests.tolerance import assert_matches

pytestmark = ignores_sparse_warnings
LAYERS = [
    ("FAConv", {}),
    ("FAConv", {"flow": "target_to_source", "cached": True}),
    ("FAConv", {"normalize": False, "eps": 0.0}),
    ("GATConv", {}),
    ("GATConv", {"edge_dim": 1, "concat": False}),
]
with_options = pytest.mark.parametrize(("name", "options"), LAYERS)


def layers_of(name, **options):
    return twins(name, WIDTH, **options) if name == "FAConv" else twins(name, **options)


def attend(layer, x, graph, values=None):
    takes_values = not getattr(layer, "normalize", False)
    arguments = (x, x) if hasattr(layer, "eps") else (x,)
    out, (_, alpha) = layer(
        *arguments, graph, values if takes_values else None, return_attention_weights=True
    )
    return out, alpha


def attributions(layer, *arguments, penalty=0.0):
    out, alpha = attend(layer, *arguments)
    factors = torch.arange(out.shape[-1], device=out.device) - 1.5
    return alpha, *torch.autograd.grad((out * factors).sum() + penalty * alpha.square().sum(), alpha)


@both_paths
@with_options
@pytest.mark.parametrize("penalty", [0.0, 0.1])
def test_the_gradient_is_pygs(path, name, options, penalty, device):
    (ours, theirs), (x, _, edge_index) = layers_of(name, device=device, **options), small_case(device=device)
    arguments = x, edge_index, weights_for(edge_index)
    assert_all_match(*(attributions(layer, *arguments, penalty=penalty) for layer in (path(ours), theirs)))


@both_paths
@pytest.mark.parametrize("name", ["FAConv", "GATConv"])
def test_the_gradient_beside_a_matrix(path, name):
    (ours, theirs), (x, _, edge_index) = layers_of(name), small_case()
    matrix = torch.sparse_coo_tensor(
        edge_index, weights_for(edge_index, False), (NODES, NODES)
    ).to_sparse_csr()
    assert_all_match(*(attributions(layer, x, matrix) for layer in (path(ours), theirs)))


@both_paths
@pytest.mark.parametrize("name", ["FAConv", "GATConv"])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_gradient_in_sixteen_bits(path, name, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    (ours, theirs), (x, _, edge_index) = layers_of(name, dtype=dtype), small_case(dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        found, their_alpha = attributions(path(ours), x, edge_index), attend(theirs, x, edge_index)[1]
    assert found[0].dtype == their_alpha.dtype
    assert_all_match(found, attributions(theirs.double(), x.double(), edge_index), torch.bfloat16)


@both_paths
@pytest.mark.parametrize(("name", "options"), [("FAConv", {"eps": 0.0}), ("GATConv", {"bias": False})])
def test_gradient_times_attention_adds_up_to_the_output_under_dropout(path, name, options):
    layer, (x, grad, edge_index) = path(layers_of(name, dropout=0.5, **options)[0]), small_case()
    out, alpha = attend(layer, x, edge_index)
    total = (out.mul_(2)[:, :WIDTH] * grad).sum()
    shares = torch.autograd.grad(total, alpha)[0] * alpha
    assert_matches(shares.sum(), total)
    assert (shares == 0).any()


@pytest.mark.parametrize(("node_dim", "shape"), [(-2, (3, NODES, WIDTH)), (0, (NODES, 3, WIDTH))])
def test_each_matrix_of_a_batch_has_its_own_gradient(node_dim, shape):
    ours, theirs = layers_of("FAConv", node_dim=node_dim)[0], layers_of("FAConv")[1]
    x, edge_index, batch_dim = features(*shape), small_case()[2], int(node_dim == 0)
    expected = [attributions(theirs, matrix, edge_index)[1] for matrix in x.unbind(batch_dim)]
    assert_matches(attributions(ours, x, edge_index)[1], torch.stack(expected, batch_dim))

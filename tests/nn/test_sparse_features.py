"""A user's own model takes `SparseFeatures` in place of dense features."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional

import fastfagcn as ff
from tests.fa_conv_cases import assert_all_match, gradients
from tests.graphs import random_edges
from tests.tolerance import assert_matches

NODES, WIDTH = 30, 12
EDGES = random_edges(NODES, 80)[0]


def words(device="cpu", width=WIDTH):
    dense = (torch.rand(NODES, width, dtype=torch.float64) * (torch.rand(NODES, width) < 0.2)).to(device)
    return dense, ff.SparseFeatures(dense.to_sparse())


@pytest.mark.parametrize(
    ("make", "takes_edges"),
    [
        (lambda: nn.Linear(WIDTH, 3), False),
        (lambda: nn.Linear(WIDTH, 3, bias=False), False),
        (lambda: nn.LazyLinear(3), False),
        (lambda: pyg.Linear(WIDTH, 3), False),
        (lambda: pyg.Linear(-1, 3), False),
        (lambda: nn.Sequential(nn.Dropout(0.5), nn.Linear(WIDTH, 5), nn.ReLU(inplace=True)).eval(), False),
        (lambda: pyg.MLP([WIDTH, 5, 3]), False),
        (lambda: pyg.GCNConv(-1, 3), True),
        (lambda: ff.GCNConv(-1, 3), True),
        (lambda: ff.GATConv(WIDTH, 3, heads=2, residual=True), True),
    ],
)
def test_a_model_gives_what_it_gives_for_dense_features(make, takes_edges):
    found = []
    for x in words():
        torch.manual_seed(1)
        model = make().double()
        out = model(x, EDGES) if takes_edges else model(x)
        found.append((out, *gradients([out], list(model.parameters()))))
    assert_all_match(*found)


@pytest.mark.parametrize(
    "drop", [nn.Dropout(0.25), lambda x: functional.dropout(x, p=0.25), lambda x: ff.dropout(x, 0.25)]
)
def test_dropout_draws_one_mask_that_every_reader_sees(drop, device):
    dense, features = words(device, 400)
    identity, dropped = torch.eye(400, dtype=torch.float64, device=device), drop(features)
    first, second, other, whole = (
        functional.linear(x, identity) for x in (dropped, dropped, drop(features), features)
    )
    assert torch.equal(first, second) and not torch.equal(first, other) and torch.equal(whole, dense)
    assert_matches(first, dense / 0.75 * (first != 0))
    assert (first.count_nonzero() / dense.count_nonzero()).item() == pytest.approx(0.75, abs=0.04)


def test_autocast_and_copying():
    (dense, features), linear = words(), nn.Linear(WIDTH, 3)
    with torch.autocast("cpu", torch.bfloat16):
        out = linear(copy.deepcopy(features))
    assert out.dtype == torch.bfloat16
    assert_matches(out, linear.double()(dense))


def test_a_compiled_model():
    torch.compiler.reset()
    (dense, features), model = words(), nn.Sequential(nn.Dropout(0.5), nn.Linear(WIDTH, 3)).double()
    compiled = torch.compile(model, backend="aot_eager")
    assert not torch.allclose(compiled(features), model.eval()(dense))
    assert_matches(compiled(features), model(dense))


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (torch.relu, TypeError),
        (nn.LayerNorm(WIDTH), TypeError),
        (lambda x: torch.cat([x, x]), TypeError),
        (lambda x: x[0], TypeError),
        (lambda x: 2 * x, TypeError),
        (lambda x: x @ torch.ones(WIDTH, 2), TypeError),
        (lambda x: functional.linear(torch.ones(2, WIDTH), x), TypeError),
        (lambda x: pyg.GATConv(WIDTH, 2)(x, EDGES), TypeError),
        (lambda x: x.relu(), AttributeError),
    ],
)
def test_anything_else_is_refused_with_advice(use, error):
    with pytest.raises(error, match=r"SparseFeatures.*dropout and a linear layer"):
        use(words()[1])


def test_a_layer_that_does_not_fit_is_named():
    features = words()[1]
    with pytest.raises(ValueError, match="x must have the layer's 5 channels"):
        nn.Linear(5, 3)(features)
    with pytest.raises(ValueError, match="inplace=False"):
        nn.Dropout(inplace=True)(features)

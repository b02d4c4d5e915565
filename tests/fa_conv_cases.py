"""Our FAConv beside PyG's, with the same weights."""

import pytest
import torch
from torch_geometric.nn import FAConv as PyGFAConv

import fastfagcn as ff
from tests.graphs import random_edges
from tests.tolerance import assert_matches

NODES, WIDTH = 9, 4


def twins(channels=WIDTH, dtype=torch.float64, device="cpu", **options):
    """(ours, PyG's), as the same seed draws them."""
    layers = []
    for layer_class in (ff.FAConv, PyGFAConv):
        torch.manual_seed(1)
        layers.append(layer_class(channels, **options).to(device, dtype))
    return layers


def features(*shape, dtype=torch.float64, device="cpu"):
    return torch.randn(shape or (NODES, WIDTH), dtype=dtype, device=device, requires_grad=True)


def small_case(dtype=torch.float64, device="cpu"):
    """x, x_0 and a directed edge_index of 30 edges, with loops and duplicates."""
    edge_index = random_edges(NODES, 30)[0].to(device)
    return features(dtype=dtype, device=device), features(dtype=dtype, device=device), edge_index


def gradients(outputs, inputs, **options):
    loss = sum(output.sin().sum() for output in outputs)
    return torch.autograd.grad(loss, inputs, materialize_grads=True, **options)


def results(conv, x, x_0, edge_index, edge_weight=None, attention=None):
    """The output, any attention, and the gradient of everything that takes one."""
    returned = conv(x, x_0, edge_index, edge_weight, attention)
    outputs, indices = (
        ([returned], []) if attention is None else ([returned[0], returned[1][1]], [returned[1][0]])
    )
    given = (x, x_0, edge_weight, *conv.parameters())
    return *indices, *outputs, *gradients(outputs, [t for t in given if t is not None and t.requires_grad])


def assert_all_match(actual, expected, dtype=None):
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert got.layout == wanted.layout
        if got.is_floating_point():
            assert_matches(got.to_dense(), wanted.to_dense(), dtype, f"result {position}", floor=1.0)
        else:
            assert got.dtype == wanted.dtype and torch.equal(got.cpu(), wanted.cpu())


def assert_like_pyg(layers, *arguments, **options):
    ours, theirs = (results(layer, *arguments, **options) for layer in layers)
    assert [t.dtype for t in ours] == [t.dtype for t in theirs]
    assert_all_match(ours, theirs)


def assert_unfused(conv, reason):
    path = conv.which_path(features())
    assert not path.fused and reason in path.reason


def unfuse(conv):
    conv.register_message_forward_hook(lambda *_: None)
    return conv


both_paths = pytest.mark.parametrize("path", [lambda conv: conv, unfuse], ids=["fused", "unfused"])


class Parent(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index):
        return self.conv(x, x, edge_index)


class Stack(torch.nn.Module):
    """A FAGCN as a PyG user writes it."""

    def __init__(self, layer_class, classes=3, **options):
        super().__init__()
        self.encoder = torch.nn.Linear(WIDTH, 8)
        self.convs = torch.nn.ModuleList(layer_class(8, **options) for _ in range(2))
        self.decoder = torch.nn.Linear(8, classes)

    def forward(self, x, edge_index):
        h = h_0 = self.encoder(x).relu()
        for conv in self.convs:
            h = conv(h, h_0, edge_index)
        return self.decoder(h)


def twin_stacks(dtype=torch.float64, **options):
    models = []
    for layer_class in (ff.FAConv, PyGFAConv):
        torch.manual_seed(1)
        models.append(Stack(layer_class, **options).to(dtype))
    return models


def training_step(model, x, edge_index):
    out = model(x, edge_index)
    return out, *gradients([out], [x, *model.parameters()])

"""Our GCNConv, GATConv and APPNP beside PyG's, with the same weights."""

import pytest
import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.utils._pytree import tree_leaves

import fastfagcn as ff
from tests.fa_conv_cases import WIDTH, assert_all_match, gradients

ARGUMENTS = {"GCNConv": (WIDTH, 3), "GATConv": (WIDTH, 3, 2), "APPNP": (3, 0.2)}
each_layer = pytest.mark.parametrize("name", ARGUMENTS)
ignores_sparse_warnings = pytest.mark.filterwarnings(
    "ignore:Sparse (CS. tensor support|invariant checks)", "ignore:Converting sparse tensor"
)


def twins(name, *arguments, dtype=torch.float64, device="cpu", **options):
    """(ours, PyG's), as the same seed draws them, but with a bias that is not zero."""
    layers = []
    for package in (ff, pyg):
        torch.manual_seed(1)
        layers.append(getattr(package, name)(*(arguments or ARGUMENTS[name]), **options))
        if getattr(layers[-1], "bias", None) is not None:
            torch.nn.init.normal_(layers[-1].bias)
    return [layer.to(device, dtype) for layer in layers]


def weights_for(edge_index, trained=True, dtype=torch.float64):
    return (torch.rand(edge_index.shape[1], dtype=dtype, device=edge_index.device) + 0.5).requires_grad_(
        trained
    )


def results(layer, *arguments, **options):
    """All that the call returns, and the gradient of everything that takes one."""
    returned = tree_leaves(layer(*arguments, **options))
    given = [t for t in (*tree_leaves(arguments), *layer.parameters()) if isinstance(t, Tensor)]
    outputs = [t for t in returned if t.is_floating_point() and t.layout is torch.strided]
    return *returned, *gradients(outputs, [t for t in given if t.requires_grad])


def assert_like_pyg(layers, *arguments, **options):
    ours, theirs = (results(layer, *arguments, **options) for layer in layers)
    assert [t.dtype for t in ours] == [t.dtype for t in theirs]
    assert_all_match(ours, theirs)


class Parent(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index, per_edge: Tensor | None = None):
        return self.conv(x, edge_index, per_edge)

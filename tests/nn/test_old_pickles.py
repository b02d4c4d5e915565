"""What version 0.2 pickled with a model still works: its cached graphs, `Graph`s and `SparseFeatures`."""

import warnings
from pathlib import Path

import pytest
import torch
import torch_geometric.nn as pyg

import fastfagcn as ff
from tests.tolerance import assert_matches

# The file was made from these, by `torch.save` of a dictionary.
EDGES, WEIGHTS = torch.tensor([[0, 1, 2, 2, 3], [1, 2, 0, 2, 0]]), torch.tensor([1.0, 2, 3, 4, 5])
X = torch.arange(8.0).view(4, 2)


@pytest.fixture
def old():
    return torch.load(Path(__file__).with_name("pickled_by_0_2.pt"), weights_only=False)


@pytest.mark.filterwarnings("ignore:Sparse (CS. tensor support|invariant checks)", "ignore:Converting sparse")
@pytest.mark.parametrize("aggr", ["add", "mean"], ids=["fused", "unfused"])
def test_cached_graphs(old, aggr):
    matrix = torch.sparse_coo_tensor(EDGES, WEIGHTS, (4, 4)).coalesce()
    cases = [((EDGES,), {}), ((EDGES, WEIGHTS), {"flow": "target_to_source"}), ((matrix,), {})]
    for kept, (arguments, options) in zip(old["kept"], cases, strict=True):
        conv = pyg.GCNConv(2, 2, improved=True, aggr=aggr, **options)
        expected = conv(X, *arguments)
        conv.cached, conv._cached_edge_index = True, kept
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "a layer with cached")
            assert_matches(ff.accelerate(conv)(X, *arguments), expected)
        assert conv._cached_edge_index is kept


def test_graphs_and_features(old):
    new = ff.Graph(EDGES, 4, WEIGHTS), ff.Graph.undirected(EDGES, 4), ff.Graph.bipartite(EDGES, 4, 3, WEIGHTS)
    for loaded, made in zip(old["graphs"], new, strict=True):
        assert_matches(ff.spmm(X, loaded), ff.spmm(X, made))
    linear = torch.nn.Linear(2, 3)
    assert_matches(linear(old["features"]), linear(X))

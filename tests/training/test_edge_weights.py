"""Edge weights are used wherever they can be, and otherwise the user is told."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch_geometric.nn import GCNConv, SAGEConv

import fastfagcn as ff
from fastfagcn.nn.gcn import GCN
from fastfagcn.nn.model_graph import undirected_with_weights
from tests.training.test_auto import Watcher


@pytest.fixture
def weighted(small):
    return replace(
        small, edge_weight=np.random.default_rng(0).integers(0, 5, small.num_edges).astype("f") ** 2
    )


def losses(data, **options):
    return [epoch.val_loss for epoch in ff.train(data, epochs=2, **options).runs[0].history]


def test_repeats_add_up_and_a_pair_takes_its_heavier_direction():
    edge_index = torch.tensor([[0, 0, 1, 1, 2, 3], [1, 1, 0, 2, 2, 0]])
    edges, weights = undirected_with_weights(edge_index, 4, torch.tensor([1.0, 2, 2, 1, 9, 0]))
    assert dict(zip(map(tuple, edges.t().tolist()), weights.tolist(), strict=True)) == {
        (0, 1): 1.5,
        (1, 0): 1.5,
        (1, 2): 0.5,
        (2, 1): 0.5,
    }


def test_equal_weights_of_any_size_give_the_plain_graph(small):
    model, x = GCN(32, 8, 4).eval(), torch.from_numpy(small.x)
    edges = torch.from_numpy(small.edge_index).unique(dim=1)
    graph = model.prepare(edges, 120, torch.full(edges.shape[1:], 1e30))
    torch.testing.assert_close(model(x, graph), model(x, edges))


@pytest.mark.parametrize("model", ["fagcn", "residual", "gcn", "appnp"])
def test_they_change_the_result_alike_on_the_full_graph_and_in_batches(
    small, weighted, tmp_path, device, model
):
    options = {"model": model, "layers": 2, "hidden": 8, "dropout": 0.0, "device": device}
    whole = losses(weighted, out=tmp_path, **options)
    assert whole != losses(small, **options)
    if model != "residual":
        assert losses(weighted, batch_size=999, fanout=(-1, -1), **options) == pytest.approx(whole, rel=1e-4)
    tables = (ff.predict(tmp_path, weighted, batch_size=size, device=device) for size in (None, 50))
    np.testing.assert_allclose(*(table.filter(like="p_") for table in tables), atol=1e-5)


@pytest.mark.parametrize("model", ["gat", "sata", lambda: SAGEConv(32, 4)])
def test_a_model_that_cannot_use_them_says_so(small, weighted, model):
    assert losses(weighted, model=model, progress=(seen := Watcher())) == losses(small, model=model)
    assert "counts all edges alike" in seen.notes


def test_a_module_of_ones_own_gets_them_by_name(small, weighted):
    module = GCNConv(32, 4)
    assert losses(weighted, model=module, progress=(seen := Watcher())) != losses(small, model=module)
    assert "alike" not in seen.notes

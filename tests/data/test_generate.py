import numpy as np
import pytest
import torch
from scipy import sparse

from fastfagcn.data import generate
from fastfagcn.data.summary import summarize


@pytest.mark.parametrize("make", [generate.uniform_edges, generate.skewed_edges, generate.community_edges])
@pytest.mark.parametrize("directed", [False, True])
def test_structures(make, directed, device, monkeypatch):
    monkeypatch.setattr(generate, "_BLOCK_EDGES", 300)
    edges = make(50, 2001, seed=1, device=device, directed=directed)
    assert edges.shape == (2, 2000 + directed) and edges.device.type == device
    assert edges.unique().tolist() == list(range(50)) and (edges[0] != edges[1]).all()
    assert torch.equal(edges[:, :1000], edges[:, 1000:2000].flip(0)) != directed
    assert torch.equal(
        edges, make(50, 2001, seed=1, device=device, directed=directed, dtype=torch.int32).long()
    )
    assert not torch.equal(edges, make(50, 2001, seed=2, device=device, directed=directed))
    with pytest.raises(ValueError, match="num_nodes"):
        make(1, 10)


def test_skewed_degrees_follow_the_rank_weights():
    degrees, nodes = generate.skewed_edges(200, 400_000)[0].bincount().sort(descending=True)
    weights = np.arange(1, 201) ** -0.5
    np.testing.assert_allclose(degrees, 400_000 * weights / weights.sum(), rtol=0.06)
    assert nodes[:5].tolist() != list(range(5))


def test_most_edges_stay_in_their_community():
    edges = generate.community_edges(200, 200_000, community_size=20, directed=True)
    counts = torch.bincount(edges[0] * 200 + edges[1], minlength=200**2).view(200, 200)
    # A pair in one community is drawn about 41 times, and any other once.
    inside = counts > 12
    assert inside.sum(1).median() in (19, 20)
    assert counts[inside].sum() / 200_000 == pytest.approx(0.82, abs=0.02)


def test_small_graphs_are_connected_and_apart():
    edges, num_nodes = generate.small_graph_batch(30)
    matrix = sparse.csr_array((np.ones(edges.shape[1]), edges.numpy()), shape=(num_nodes, num_nodes))
    assert sparse.csgraph.connected_components(matrix)[0] == 30 and (matrix != matrix.T).nnz == 0


def test_the_heterophilous_graph_says_more_than_its_features():
    dataset = generate.heterophilous_dataset()
    neighbours = sparse.csr_array((np.ones(dataset.num_edges), dataset.edge_index)) @ dataset.x

    def accuracy(x):
        weights = np.linalg.lstsq(x[:1000], np.eye(4)[dataset.y[:1000]], rcond=None)[0]
        return np.mean((x[1000:] @ weights).argmax(1) == dataset.y[1000:])

    assert summarize(dataset)["homophily"] < 0.1
    assert accuracy(np.hstack([dataset.x, neighbours])) > accuracy(dataset.x) + 0.25


@pytest.mark.parametrize("p_between", [0.01, 0.1])
def test_two_classes(p_between):
    dataset = generate.two_class_dataset(p_between)
    summary = summarize(dataset)
    assert summary["edges"] == pytest.approx(20_000 * (0.05 + p_between), rel=0.1)
    assert summary["homophily"] == pytest.approx(0.05 / (0.05 + p_between), abs=0.05)
    assert [dataset.x[dataset.y == k].mean() for k in (0, 1)] == pytest.approx([-0.5, 0.5], abs=0.07)

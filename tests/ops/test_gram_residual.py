import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfagcn.graph.graph import Graph
from fastfagcn.ops.gram_residual import gram_residual_loss, gram_residual_matmul
from fastfagcn.reference import gram_residual as reference
from tests.pairwise_cases import LargestTensor, assert_agrees
from tests.tolerance import assert_matches

LINKS = [None, "relu", "sigmoid"]


def problem(num_nodes=41, num_edges=300, dtype=torch.float32, device="cpu"):
    """A directed graph with loops and repeated edges, whose last node is isolated, and tensors for it."""
    edge_index = torch.randint(max(num_nodes - 1, 1), (2, num_edges), device=device)
    u, v = (torch.randn(num_nodes, width, dtype=dtype, device=device) / 2 for width in (7, 5))
    u[2::5] = 0
    inputs = {"u": u, "v": v, "weights": torch.rand(num_edges, dtype=dtype, device=device)}
    return as_given(edge_index, num_nodes), {name: x.requires_grad_() for name, x in inputs.items()}


def as_given(edge_index, num_nodes, weights=None):
    return Graph(edge_index, num_nodes, weights, self_loops=False, normalize=False)


def dense(graph, weights):
    return reference.dense_adjacency(graph.edge_index, weights, graph.num_nodes)


def assert_product_agrees(graph, inputs, link, **tolerance):
    assert_agrees(
        lambda u, v, weights: gram_residual_matmul(u, graph.with_weights(weights), v, 0.7, link),
        lambda u, v, weights: reference.gram_residual_matmul(u, dense(graph, weights), v, 0.7, link),
        inputs,
        **tolerance,
    )


def assert_loss_agrees(graph, inputs, **tolerance):
    assert_agrees(
        lambda u, weights: gram_residual_loss(u, graph.with_weights(weights)),
        lambda u, weights: reference.gram_residual_loss(u, dense(graph, weights)),
        {"u": inputs["u"], "weights": inputs["weights"]},
        **tolerance,
    )


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_product_matches_dense(device, dtype, link):
    assert_product_agrees(*problem(dtype=dtype, device=device), link)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_loss_matches_dense(device, dtype):
    graph, inputs = problem(dtype=dtype, device=device)
    assert graph.has_duplicates
    assert_loss_agrees(graph, inputs, dtype=dtype)


@settings(max_examples=40)
@given(num_nodes=st.integers(1, 30), num_edges=st.integers(0, 90), link=st.sampled_from(LINKS))
def test_any_graph(num_nodes, num_edges, link):
    torch.manual_seed(0)
    graph, inputs = problem(num_nodes, num_edges)
    assert_product_agrees(graph, inputs, link, floor=1.0)
    assert_loss_agrees(graph, inputs, floor=1.0)


def test_the_default_graph_is_normalised_with_loops(device):
    given_graph, inputs = problem(device=device)
    graph, u, v = Graph(given_graph.edge_index, 41), inputs["u"], inputs["v"]
    adjacency = dense(given_graph, torch.ones(300, dtype=torch.float64, device=device)).fill_diagonal_(1)
    scale = adjacency.sum(dim=1).rsqrt()
    adjacency = scale[:, None] * adjacency * scale
    assert_matches(
        gram_residual_matmul(u, graph, v), reference.gram_residual_matmul(u.double(), adjacency, v.double())
    )
    assert_matches(gram_residual_loss(u, graph), reference.gram_residual_loss(u.double(), adjacency))


def test_loss_is_accurate_when_its_terms_cancel(device):
    """Ā is UUᵀ to four digits, each entry split between two edges, so the loss is 1e-8 of its terms."""
    u = torch.randn(30, 4, device=device)
    pairs = torch.cartesian_prod(*2 * [torch.arange(30, device=device)]).T
    entries = (u @ u.T).flatten() * (1 + 1e-4 * torch.randn(900, device=device))
    share = torch.rand_like(entries)
    weights = torch.cat([share * entries, (1 - share) * entries])
    graph = as_given(pairs.repeat(1, 2), 30)
    assert gram_residual_loss(u, graph.with_weights(weights)) < 1e-7 * entries.square().sum()
    assert_loss_agrees(graph, {"u": u.requires_grad_(), "weights": weights.requires_grad_()})


def test_gradcheck_through_normalisation():
    graph, inputs = problem(6, 14, torch.float64)
    inputs["u"] = torch.randn(6, 3, dtype=torch.float64, requires_grad=True)  # Zero rows sit on relu's kink.

    def function(u, v, weights):
        trained = Graph(graph.edge_index, 6, weights + 1)
        return gram_residual_loss(u, trained), *(
            gram_residual_matmul(u, trained, v, link=link) for link in LINKS
        )

    assert torch.autograd.gradcheck(function, tuple(inputs.values()), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tuple(inputs.values()), fast_mode=True)


def test_compiles_as_one_graph_and_repeats(device):
    graph, inputs = problem(device=device)

    def function(u, v, weights):
        trained = graph.with_weights(weights)
        products = [gram_residual_matmul(u, trained, v, link=link) for link in (None, "relu")]
        return gram_residual_loss(u, trained) + sum(products).square().sum()

    def run(f):
        loss = f(**inputs)
        return loss, *torch.autograd.grad(loss, list(inputs.values()))

    eager = run(function)
    assert all(map(torch.equal, run(function), eager))
    for found, expected in zip(
        run(torch.compile(function, backend="aot_eager", fullgraph=True)), eager, strict=True
    ):
        assert_matches(found, expected)


def test_no_square_matrix_and_nothing_per_edge_and_channel():
    graph, inputs = problem(500, 2000)
    u, v, weights = inputs.values()
    with LargestTensor() as largest:
        trained = graph.with_weights(weights)
        (gram_residual_matmul(u, trained, v).sum() + gram_residual_loss(u, trained)).backward()
    assert largest.elements <= 2 * 2000


def test_bad_arguments():
    graph, inputs = problem()
    u, v = inputs["u"], inputs["v"]
    rectangular = Graph(torch.tensor([[5], [0]]), 41, num_targets=3)
    for call, error, message in [
        (lambda: gram_residual_matmul(u[1:], graph, v), ValueError, "u must have shape"),
        (lambda: gram_residual_matmul(u, graph, v[1:]), ValueError, "v must have shape"),
        (lambda: gram_residual_matmul(u, graph, v.double()), TypeError, "v must have dtype"),
        (lambda: gram_residual_matmul(u, graph, v, link="exp"), ValueError, "link must be"),
        (lambda: gram_residual_matmul(u, graph, v, scale="2"), TypeError, "scale must be"),
        (lambda: gram_residual_matmul(u, rectangular, v), ValueError, "graph must be square"),
        (lambda: gram_residual_loss(u, graph.edge_index), TypeError, "graph must be a Graph"),
        (lambda: gram_residual_loss(u, rectangular), ValueError, "graph must be square"),
    ]:
        with pytest.raises(error, match=message):
            call()

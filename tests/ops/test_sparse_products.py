import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastfagcn as ff
from fastfagcn.checks import FEATURE_DTYPES, accumulator_dtype
from fastfagcn.reference.dropout import dropout_factors
from tests.graphs import AWKWARD, random_edges, with_hubs
from tests.tolerance import assert_matches


def dense(graph):
    source, target = graph.edge_index
    matrix = torch.zeros(graph.num_targets, graph.num_nodes, dtype=torch.float64, device=graph.device)
    return matrix.index_put((target, source), graph.weights(torch.float64), accumulate=True)


def check_against(function, formula, inputs, dtype):
    """Values and gradients of `function`, beside those of `formula` in float64."""
    leaves = [value.detach().requires_grad_() for value in inputs]
    wide = [value.detach().double().requires_grad_() for value in inputs]
    actual, expected = function(*leaves), formula(*wide)
    grad = torch.randn_like(actual)
    assert_matches(actual, expected, dtype, floor=1)
    pairs = zip(
        torch.autograd.grad(actual, leaves, grad),
        torch.autograd.grad(expected, wide, grad.double()),
        strict=True,
    )
    for position, (got, wanted) in enumerate(pairs):
        assert_matches(
            got, wanted, dtype, f"gradient {position}", floor=grad.numel() ** 0.5 if got.numel() == 1 else 1
        )


@pytest.mark.parametrize("name", AWKWARD)
def test_spmm_with_trained_weights(target, name):
    graph = ff.Graph(*AWKWARD[name]).to(target.device)
    inputs = [torch.randn(size, device=target.device) for size in ((graph.num_nodes, 8), (graph.num_edges,))]
    check_against(
        lambda x, w: ff.spmm(x, graph.with_weights(w), backend=target.backend),
        lambda x, w: dense(graph.with_weights(w)) @ x,
        inputs,
        torch.float32,
    )


@pytest.mark.parametrize("dtype", FEATURE_DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 2, 67, 272])
def test_spmm_and_edge_dot_on_a_rectangle(target, width, dtype):
    graph = ff.Graph(*random_edges(9, 20, targets=4), num_targets=4).to(target.device)
    left, right = (torch.randn(rows, width, device=target.device).to(dtype) for rows in (4, 9))
    source, receiver = graph.edge_index
    options = {"backend": target.backend}
    check_against(
        lambda y: ff.spmm(y, graph, transpose=True, **options), lambda y: dense(graph).t() @ y, [left], dtype
    )
    check_against(
        lambda a, b: ff.edge_dot(a, b, graph, **options),
        lambda a, b: (a @ b.t())[receiver, source],
        [left, right],
        dtype,
    )
    assert ff.edge_dot(left, right, graph, **options).dtype == accumulator_dtype(dtype)


def check_heads(graph, target, shape, dtype):
    graph = graph.to(target.device)
    source, receiver = graph.edge_index
    check_against(
        lambda a, b: ff.edge_dot(a, b, graph, backend=target.backend),
        lambda a, b: (a[receiver] * b[source]).sum(-1),
        [torch.randn(rows, *shape).to(target.device, dtype) for rows in (graph.num_targets, graph.num_nodes)],
        dtype,
    )


@pytest.mark.usefixtures("nan_in_new_tensors")
@pytest.mark.parametrize(
    "shape", [(1, 1), (3, 2), (8, 8), (6, 32), (4, 16), (2, 32), (19, 5), (2, 263), (0, 4), (2, 0)], ids=str
)
def test_edge_dot_with_heads(target, shape):
    if target.is_slow and shape[0] > 3:
        pytest.skip("too slow without a GPU; the others take the same paths")
    check_heads(ff.Graph(*with_hubs(5, 35 if target.is_slow else 600)), target, shape, torch.float32)


def test_edge_dot_with_any_heads_on_any_graph(target):
    @settings(max_examples=3 if target.is_slow or target.backend == "triton" else 40)
    @given(st.integers(1, 24), st.integers(1, 24), st.integers(0, 12 if target.is_slow else 120), st.data())
    def agrees(sources, targets, edges, data):
        graph = ff.Graph.bipartite(random_edges(sources, edges, targets=targets)[0], sources, targets)
        shape = data.draw(st.integers(1, 9)), data.draw(st.integers(1, 40))
        check_heads(graph, target, shape, data.draw(st.sampled_from(FEATURE_DTYPES)))

    agrees()


@pytest.mark.parametrize("backend", [None, "reference"])
def test_edge_dot_with_heads_is_differentiable_twice(device, backend):
    graph = ff.Graph.bipartite(random_edges(5, 9, targets=3)[0], 5, 3).to(device)
    options = {"dtype": torch.float64, "device": device, "requires_grad": True}
    inputs = torch.randn(3, 2, 3, **options), torch.randn(5, 2, 3, **options)

    def products(left, right):
        return ff.edge_dot(left, right, graph, backend=backend)

    assert torch.autograd.gradcheck(products, inputs, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(products, inputs, fast_mode=True)


def test_dot_product_attention_compiles_whole(device):
    graph = ff.Graph(*random_edges(6, 20), normalize=False).to(device)

    def attend(q, k, v):
        scores = ff.edge_dot(q, k, graph)
        return ff.gated_aggregate(v, graph, None, None, gate="softmax", edge_score=scores, negative_slope=1)

    inputs = torch.randn(3, 6, 2, 4, device=device).unbind()
    check_against(torch.compile(attend, fullgraph=True, backend="aot_eager"), attend, inputs, torch.float32)


@pytest.mark.parametrize(
    ("left", "right", "error", "message"),
    [
        (torch.ones(4, 6), torch.ones(4, 2, 3), ValueError, r"left must have shape \(4, 2, 3\)"),
        (torch.ones(4, 3, 2), torch.ones(4, 2, 3), ValueError, r"left must have shape \(4, 2, 3\)"),
        (torch.ones(4, 2, 3), torch.ones(4, 3), ValueError, r"left must have shape \(4, 3\)"),
        (torch.ones(4, 2, 3), torch.ones(5, 2, 3), ValueError, r"right must have shape \(4, H, C\)"),
        (torch.ones(4, 2, 3).double(), torch.ones(4, 2, 3), TypeError, "left must have dtype"),
        (torch.ones(4, 2, 3, device="meta"), torch.ones(4, 2, 3), ValueError, "left is on meta"),
        (None, torch.ones(4, 2, 3), TypeError, "left must be a tensor"),
    ],
)
def test_edge_dot_names_factors_whose_heads_do_not_fit(left, right, error, message):
    with pytest.raises(error, match=message):
        ff.edge_dot(left, right, ff.Graph(torch.tensor([[0], [1]]), 4))


def test_matrix_with_more_rows_than_columns(target):
    edge_index, _ = random_edges(3, 40, targets=50)
    graph = ff.Graph.bipartite(edge_index, 3, 50, torch.randn(40), False).to(target.device)
    x = torch.randn(3, 5, device=target.device)
    check_against(
        lambda x: ff.spmm(x, graph, backend=target.backend), lambda x: dense(graph) @ x, [x], x.dtype
    )


def test_row_sums(target):
    graph = ff.Graph(*AWKWARD["directed"]).to(target.device)
    assert_matches(ff.row_sums(graph, backend=target.backend), dense(graph).sum(1))


@pytest.mark.parametrize("transpose", [False, True])
def test_spmm_with_dropout_is_differentiable_twice(target, transpose):
    graph = ff.Graph(*random_edges(5, 9)).to(target.device)

    def product(x, weights, backend=target.backend):
        torch.manual_seed(1)
        return ff.spmm(x, graph.with_weights(weights), transpose=transpose, dropout=0.4, backend=backend)

    options = {"dtype": torch.float64, "device": target.device, "requires_grad": True}
    inputs = [torch.randn(5, 2, **options), torch.randn(graph.num_edges, **options)]
    assert_matches(product(*inputs), product(*inputs, backend="reference"))
    assert torch.autograd.gradcheck(product, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(product, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", FEATURE_DTYPES, ids=str)
def test_fa_coefficients(target, dtype):
    graph = ff.Graph(*random_edges(20, 60, targets=8), num_targets=8).to(target.device)
    source, receiver = graph.edge_index
    inputs = [(torch.randn(size, device=target.device) / 2).to(dtype) for size in ((20, 7), (2, 7), (1,))]
    check_against(
        lambda x, gate, bias: ff.fa_coefficients(x, graph, gate, bias, backend=target.backend),
        lambda x, gate, bias: torch.tanh(torch.cat([x[receiver], x[source]], 1) @ gate.flatten() + bias),
        inputs,
        dtype,
    )


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize(("kind", "sign"), [("low", 1), ("high", -1)])
def test_frequency_filter(target, kind, sign, order):
    graph = ff.Graph(*random_edges(12, 30), self_loops=False).to(target.device)
    x, eps = torch.randn(12, 8, device=target.device), torch.tensor(0.3, device=target.device)

    def formula(x, eps=0.3):
        return (eps * torch.eye(12).to(x) + sign * dense(graph)).matrix_power(order) @ x

    def filtered(x, eps=0.3):
        return ff.frequency_filter(x, graph, eps, kind, order, backend=target.backend)

    check_against(filtered, formula, [x], x.dtype)
    check_against(filtered, formula, [x, eps], x.dtype)


@pytest.mark.parametrize("weights", ["none", "fixed", "trained"])
@pytest.mark.parametrize("num_targets", [12, 5])
def test_high_pass_on_graphs_without_scales(target, weights, num_targets):
    edge_index = random_edges(12, 30, targets=num_targets)[0].to(target.device)
    graph = ff.Graph(edge_index, 12, None, False, False, num_targets=num_targets)
    x, values = torch.randn(12, 8, device=target.device), torch.rand(30, device=target.device)
    graph = graph.with_weights(values) if weights == "fixed" else graph

    def weighted(*trained):
        return graph.with_weights(*trained) if trained else graph

    check_against(
        lambda x, *w: ff.frequency_filter(x, weighted(*w), 0.3, "high", backend=target.backend),
        lambda x, *w: 0.3 * x[:num_targets] - dense(weighted(*w)) @ x,
        [x, values] if weights == "trained" else [x],
        x.dtype,
    )


@pytest.mark.parametrize("dropout", [0.1, 0.5, 0.9])
def test_dropout_is_unbiased_and_independent(dropout):
    count = 200_000
    factors = [
        dropout_factors(count, torch.tensor([seed]), dropout, torch.float64) for seed in (7, 7 + 2**32, 2**61)
    ]
    assert all(abs(mask.mean() - 1) < 4 * (dropout / (1 - dropout) / count) ** 0.5 for mask in factors)
    correlations = torch.stack([*factors, factors[0].roll(1), factors[0].roll(256)]).corrcoef().triu(1)
    assert correlations.abs().max() < 4 / count**0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_converts_as_in_torch(target, dtype):
    if target.is_slow:
        pytest.skip("a GPU converts in hardware")
    x = torch.arange(-(2**15), 2**15, device=target.device).short().view(dtype).view(-1, 32)
    loops = ff.Graph(torch.zeros(2, 0, dtype=torch.long, device=target.device), len(x))
    for factor in (1.0, 1.5, 0.3):
        out = ff.spmm(
            x, loops.with_weights(torch.full((len(x),), factor, device=x.device)), backend=target.backend
        )
        torch.testing.assert_close(out, (x.float() * factor).to(dtype), rtol=0, atol=0, equal_nan=True)


def test_the_advice_for_a_sparse_matrix_works():
    matrix, x = torch.randn(4, 5).relu().to_sparse(), torch.randn(5, 3)
    with pytest.raises(TypeError, match=r"use Graph\.from_sparse\(matrix\)"):
        ff.spmm(x, matrix)
    torch.testing.assert_close(ff.spmm(x, ff.Graph.from_sparse(matrix)), matrix @ x)

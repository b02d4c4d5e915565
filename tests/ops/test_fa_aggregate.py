import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastfagcn as ff
from fastfagcn.checks import FEATURE_DTYPES, accumulator_dtype
from tests.graphs import AWKWARD, edge_lists, random_edges, star, visit_in_order, with_hubs
from tests.tolerance import assert_matches

NAMES = ("x", "gate", "bias", "x0", "eps", "weights")


def make_inputs(graph, width, dtype, weighted=False):
    wide = accumulator_dtype(dtype)
    inputs = {
        "x": torch.randn(graph.num_nodes, width).to(dtype),
        "gate": torch.randn(2, width, dtype=wide) / width**0.5,
        "bias": torch.randn(1, dtype=wide),
        "x0": torch.randn(graph.num_targets, width).to(dtype),
        "eps": torch.tensor(0.3, dtype=wide),
    }
    if weighted:
        inputs["weights"] = torch.randn(graph.num_edges, dtype=wide)
    return {name: value.to(graph.device) for name, value in inputs.items()}


def layer(graph, dropout, backend, x, gate, bias, x0, eps, weights=None):
    torch.manual_seed(5)  # one dropout mask for all backends
    graph = graph if weights is None else graph.with_weights(weights)
    return ff.fa_aggregate(x, graph, gate, bias, x0, eps, dropout, backend=backend)


def results(graph, inputs, grad, dropout, backend):
    leaves = {name: value.detach().requires_grad_() for name, value in inputs.items()}
    out = layer(graph, dropout, backend, **leaves)
    return {
        "out": out,
        **dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), grad), strict=True)),
    }


def check(graph, target, width=8, dtype=torch.float32, dropout=0.0, weighted=False, arrange=lambda t: t):
    graph = graph.to(target.device)
    inputs = make_inputs(graph, width, dtype, weighted)
    grad = torch.randn_like(inputs["x0"])
    actual = results(
        graph, {k: arrange(v) for k, v in inputs.items()}, arrange(grad), dropout, target.backend
    )
    expected = results(graph, {k: v.double() for k, v in inputs.items()}, grad.double(), dropout, "reference")
    assert actual["out"].dtype == dtype
    for name, value in expected.items():
        # The parameters' gradients are sums of terms of either sign, each about the size of an output.
        floor = max(expected["out"].norm().item() if name in ("gate", "bias", "eps") else 0, 1)
        assert_matches(actual[name], value, dtype, name, floor)


def test_reference_follows_the_formula():
    edge_index, nodes = AWKWARD["directed"]
    graph = ff.Graph(edge_index, nodes)
    x, gate, bias, x0, eps = make_inputs(graph, 3, torch.float64).values()
    counts = torch.eye(nodes, dtype=torch.float64)
    for j, i in edge_index.t().tolist():
        counts[i, j] += i != j
    degrees = counts.sum(1)
    gates = torch.tanh((x @ gate[0])[:, None] + (x @ gate[1])[None, :] + bias)
    expected = eps * x0 + (counts * gates / torch.outer(degrees, degrees).sqrt()) @ x
    assert_matches(ff.fa_aggregate(x, graph, gate, bias, x0, eps, backend="reference"), expected)


@pytest.mark.parametrize("dropout", [0.0, 0.4])
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_graphs(target, name, dropout):
    check(ff.Graph(*AWKWARD[name], self_loops=not dropout), target, dropout=dropout, weighted=bool(dropout))


@pytest.mark.parametrize("dtype", FEATURE_DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 7, 32, 100, 264, 1433])
def test_widths_and_dtypes(target, width, dtype):
    edges = random_edges(5, 12) if target.is_slow and width > 32 else random_edges(37, 200)
    check(ff.Graph(*edges), target, width, dtype, dropout=0.3, weighted=True)


@pytest.mark.parametrize(
    ("width", "dtype"), [(5, torch.float32), (272, torch.bfloat16), (131, torch.float64)], ids=str
)
def test_hubs_across_tiles(target, width, dtype):
    check(ff.Graph(*with_hubs(5, 300 if target.is_slow else 2500), self_loops=False), target, width, dtype)


@pytest.mark.parametrize(
    ("width", "dtype"), [(256, torch.float32), (301, torch.float32), (544, torch.bfloat16)], ids=str
)
def test_long_wide_rows_are_summed_in_runs_with_or_without_training(target, width, dtype):
    if target.is_slow or target.device != "cpu":
        pytest.skip("only the CPU kernels do this")
    graph = ff.Graph(torch.cat([random_edges(40, 1300)[0], with_hubs(40, 300)[0]], 1), 40)
    check(graph, target, width, dtype)
    x, gate = (make_inputs(graph, width, dtype)[name] for name in ("x", "gate"))
    assert torch.equal(ff.fa_aggregate(x, graph, gate), ff.fa_aggregate(x.requires_grad_(), graph, gate))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_hub_of_degree_100000(target, dtype):
    if target.is_slow and (dtype != torch.float32 or target.backend == "triton"):
        pytest.skip("too slow without a GPU; smaller hubs take the same path")
    check(ff.Graph(*star(100_000)), target, 8, dtype, dropout=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", ["strided", "misaligned"])
def test_strided_and_misaligned_inputs(target, layout, dtype):
    def arrange(tensor):
        if layout == "strided":
            return torch.stack([tensor, tensor], -1)[..., 0]
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    check(ff.Graph(*AWKWARD["directed"]), target, 16, dtype, weighted=True, arrange=arrange)


@pytest.mark.parametrize("dtype", FEATURE_DTYPES, ids=str)
@pytest.mark.parametrize("width", [4, 16, 48, 100, 160])
def test_results_written_around_the_cache(target, width, dtype, monkeypatch):
    if target.is_slow or target.device != "cpu":
        pytest.skip("only the CPU kernels do this")
    monkeypatch.setattr("fastfagcn.kernels.cache_use._STREAMED_BYTES", 0)
    monkeypatch.setattr("fastfagcn.ops.plans.PLANS", {})
    check(ff.Graph(*with_hubs(300, 400)), target, width, dtype, dropout=0.3)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_graph_large_enough_for_every_prefetch(target, dropout):
    if target.is_slow:
        pytest.skip("too slow without a GPU")
    edge_index = torch.cat([random_edges(70_000, 530_000)[0], with_hubs()[0]], 1)
    check(ff.Graph(edge_index, 70_000), target, 16, dropout=dropout)


def test_rows_of_any_lengths_in_any_succession(target):
    """Blocks end at a hub, at a number of edges and at the end of the lists; empty rows lie anywhere."""
    if target.is_slow:
        pytest.skip("the GPU kernels have no blocks")
    runs = st.tuples(st.sampled_from([0, 1, 15, 16, 17, 49, 256, 257]), st.sampled_from([1, 2, 9, 127, 128]))

    @settings(max_examples=15)
    @given(st.lists(runs, min_size=1, max_size=4), st.sampled_from([0.0, 0.5, 0.99]), st.booleans())
    def agrees(runs, dropout, weighted):
        lengths = torch.tensor([length for length, count in runs for _ in range(count)])
        targets = torch.repeat_interleave(lengths)
        edge_index = torch.stack([torch.randint_like(targets, len(lengths)), targets])
        check(
            ff.Graph(edge_index, len(lengths), self_loops=False), target, 17, torch.float64, dropout, weighted
        )

    agrees()


@pytest.mark.parametrize("degrees", [None, torch.rand(30) + 1])
def test_rectangular(target, degrees):
    graph = ff.Graph(*random_edges(30, 90, targets=7), num_targets=7, degrees=degrees)
    check(graph, target, dropout=0.3)


@pytest.mark.usefixtures("nan_in_new_tensors")
def test_no_targets_give_gradients_of_zero(target):
    check(ff.Graph(torch.zeros(2, 0, dtype=torch.long), 50, num_targets=0), target)


@pytest.mark.parametrize("width", [12, 24, 64])
def test_needing_a_gradient_changes_no_bit(target, width):
    if target.backend != "cpu" or target.is_slow:
        pytest.skip("a GPU compiler may contract each pass's arithmetic differently")
    graph, x = ff.Graph(*random_edges(20, 500)), torch.randn(20, width, requires_grad=True)
    gate = torch.randn(2, width) / width
    assert torch.equal(ff.fa_aggregate(x, graph, gate), ff.fa_aggregate(x.detach(), graph, gate))


def test_fixed_edge_weights(target):
    edge_index, nodes = AWKWARD["directed"]
    check(ff.Graph(edge_index, nodes, torch.rand(edge_index.shape[1])), target)


def test_any_graph_and_options(target):
    compiles = target.backend == "triton"

    @settings(max_examples=8 if compiles or target.is_slow else 60)
    @given(edge_lists(), st.integers(1, 150), st.sampled_from(FEATURE_DTYPES), st.data())
    def agrees(edges, width, dtype, data):
        loops, normalize, weighted = (data.draw(st.booleans()) for _ in range(3))
        dropout = data.draw(st.sampled_from([0.0, 0.5, 1.0]))
        check(ff.Graph(*edges, None, loops, normalize), target, width, dtype, dropout, weighted)

    agrees()


@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_gradcheck(target, dropout):
    graph = ff.Graph(*random_edges(6, 14)).to(target.device)
    inputs = [value.requires_grad_() for value in make_inputs(graph, 3, torch.float64, True).values()]

    def function(*leaves):
        return layer(graph, dropout, target.backend, *leaves)

    assert torch.autograd.gradcheck(function, inputs, fast_mode=target.is_slow)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("name", NAMES)
def test_each_gradient_alone(target, name):
    graph = ff.Graph(*random_edges(6, 14)).to(target.device)
    inputs = make_inputs(graph, 8, torch.float32, True)
    grad = torch.randn_like(inputs["x0"])
    expected = results(graph, inputs, grad, 0.0, "reference")
    leaf = inputs[name].requires_grad_()
    (actual,) = torch.autograd.grad(layer(graph, 0.0, target.backend, **inputs), leaf, grad)
    assert_matches(actual, expected[name], floor=1)


@pytest.mark.parametrize("eps", [0, 0.1])
def test_inference_with_a_number_for_eps(target, eps):
    graph = ff.Graph(*with_hubs(9, 300)).to(target.device)
    x, gate, _, x0, _ = make_inputs(graph, 8, torch.float64).values()
    with torch.inference_mode():
        out = ff.fa_aggregate(x, graph, gate, x0=x0 if eps else None, eps=eps, backend=target.backend)
    assert_matches(out, ff.fa_aggregate(x, graph, gate, x0=x0, eps=eps, backend="reference"))


@pytest.mark.parametrize("width", [8, 140])
def test_threads_and_visiting_order_change_no_bit(target, width):
    nodes, edges = (30, 100) if target.is_slow else (3000, 40_000)
    edge_index = torch.cat(
        [random_edges(nodes, edges)[0], with_hubs(20, 300 if target.is_slow else 3000)[0]], 1
    )
    graph = ff.Graph(edge_index.to(target.device), nodes)
    inputs = make_inputs(graph, width, torch.float32, True)
    grad = torch.randn_like(inputs["x0"])
    first = results(graph, inputs, grad, 0.3, target.backend)
    order = torch.randperm(nodes, device=target.device)
    visit_in_order(graph, order)
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 2)
    try:
        second = results(graph, inputs, grad, 0.3, target.backend)
    finally:
        torch.set_num_threads(threads)
    for name, value in first.items():
        assert torch.equal(second[name], value), name


@pytest.mark.parametrize("width", [3, 8])
def test_nan_reaches_neighbours_only_and_zero_weight_does_not_stop_it(target, width):
    edge_index = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 2]], device=target.device)
    graph = ff.Graph(edge_index, 5, torch.tensor([1.0, 0.0, 1.0, 1.0], device=target.device), False, False)
    x, gate = torch.randn(5, width, device=target.device), torch.randn(2, width, device=target.device)
    x[1, 0] = torch.nan
    out = ff.fa_aggregate(x, graph, gate, backend=target.backend)
    assert out.isnan().all(1).tolist() == out.isnan().any(1).tolist() == [False, True, True, False, False]


def test_a_dropped_edge_is_not_read(target):
    graph = ff.Graph(*AWKWARD["directed"]).to(target.device)
    x = torch.full((graph.num_nodes, 8), torch.nan, device=target.device)
    assert not ff.fa_aggregate(x, graph, x.new_ones(2, 8), dropout=1.0, backend=target.backend).any()


@pytest.mark.parametrize("scale", [1e-6, 1e-2, 1.0, 30.0])
def test_the_gate_is_accurate_at_every_size(target, scale):
    graph = ff.Graph(torch.zeros(2, 0, dtype=torch.long, device=target.device), 500)
    x = torch.stack([torch.linspace(-scale, scale, 500), torch.ones(500)], 1).to(target.device)
    gates = ff.fa_aggregate(x, graph, x.new_tensor([[1, 0], [0, 0]]), backend=target.backend)[:, 1]
    torch.testing.assert_close(gates.double(), x[:, 0].double().tanh(), rtol=4e-6, atol=0)


@pytest.mark.parametrize("width", [3, 8, 16, 272])
def test_sums_past_the_range_of_float16_leave_the_gradients_finite(target, width):
    """The gate is nearly 0, so the output is small while the sum of its slopes is 70,000."""
    graph = ff.Graph(*star(7), self_loops=False, normalize=False).to(target.device)
    x = torch.full((8, width), 1e4, device=target.device)
    inputs = {"x": x, "gate": x.new_full((2, width), 2**-7 / 1e4 / width), "bias": None, "x0": None, "eps": 0}
    grad, found = torch.zeros_like(x).index_fill_(0, x.new_zeros(1).long(), 2**-14), []
    for dtype, backend in ((torch.float16, target.backend), (torch.float64, "reference")):
        leaves = {"x": x.to(dtype), "gate": inputs["gate"].to(accumulator_dtype(dtype), copy=True)}
        out = layer(graph, 0.0, backend, **inputs | {k: v.requires_grad_() for k, v in leaves.items()})
        found.append(torch.autograd.grad(out, leaves["gate"], grad.to(dtype))[0])
    assert_matches(*found, torch.float16)


@pytest.mark.parametrize("width", [8, 272, 273])
def test_a_float16_gradient_is_rounded_only_once_it_is_complete(target, width):
    """Node 1 sends 92,000 back through its value, and takes most of that away through its score."""
    graph = ff.Graph(torch.tensor([[1], [0]]), 2, torch.tensor([200.0]), False, False).to(target.device)
    x = torch.zeros(2, width, dtype=torch.float16, device=target.device)
    gate = torch.zeros(2, width, device=target.device)
    x[1, 0], gate[1, 0] = 1, -0.5
    out = ff.fa_aggregate(x.requires_grad_(), graph, gate, gate.new_ones(1), backend=target.backend)
    (found,) = torch.autograd.grad(out, x, torch.zeros_like(x).index_fill_(1, x.new_zeros(1).long(), 1000))
    t = torch.tensor(0.5).tanh()
    assert_matches(found[1, 0], 200 * 1000 * (t - 0.5 * (1 - t * t)))

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastfagcn as ff
from fastfagcn.checks import FEATURE_DTYPES, accumulator_dtype
from fastfagcn.reference.gates import GATES
from tests.graphs import AWKWARD, random_edges, star, visit_in_order, with_hubs
from tests.tolerance import assert_matches

pytestmark = pytest.mark.usefixtures("nan_in_new_tensors")
SCORES = ("target_score", "source_score", "edge_score")
EXTRAS = ("edge_score", "weights")


def make_inputs(graph, shape, dtype, extras=()):
    """`shape` is (heads, width) or (width,). Scores are multiples of 1/64, so that their sums are exact."""
    heads, wide = shape[:-1], accumulator_dtype(dtype)
    counts = {"target_score": graph.num_targets, "source_score": graph.num_nodes}
    counts |= {"edge_score": graph.num_edges} if "edge_score" in extras else {}
    inputs = {"values": torch.randn(graph.num_nodes, *shape).to(dtype)}
    inputs |= {
        name: torch.randn(count, *heads, dtype=wide).mul(64).round() / 64 for name, count in counts.items()
    }
    inputs |= {"weights": torch.randn(graph.num_edges, dtype=wide)} if "weights" in extras else {}
    return {name: value.to(graph.device) for name, value in inputs.items()}


def layer(graph, values, target_score=None, source_score=None, edge_score=None, weights=None, **options):
    torch.manual_seed(5)  # one dropout mask for all backends
    graph = graph if weights is None else graph.with_weights(weights)
    return ff.gated_aggregate(values, graph, target_score, source_score, edge_score=edge_score, **options)


def results(graph, inputs, grad, **options):
    leaves = {name: value.detach().requires_grad_() for name, value in inputs.items()}
    out = layer(graph, **leaves, **options)
    return {
        "out": out,
        **dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), grad), strict=True)),
    }


def check(graph, target, shape=(2, 4), dtype=torch.float32, extras=(), arrange=lambda name, t: t, **options):
    graph = graph.to(target.device)
    inputs = {name: arrange(name, value) for name, value in make_inputs(graph, shape, dtype, extras).items()}
    grad = arrange("grad", torch.randn(graph.num_targets, *shape).to(target.device, dtype))
    actual = results(graph, inputs, grad, backend=target.backend, **options)
    wide = {name: value.double() for name, value in inputs.items()}
    expected = results(graph, wide, grad.double(), backend="reference", **options)
    assert actual["out"].dtype == dtype

    # A score's gradient may cancel to 0. A target's has the terms G·S, and the softmax subtracts G·out.
    def output(target_score):
        return layer(graph, **wide | {"target_score": target_score}, **options)

    _, slopes = torch.func.jvp(output, (wide["target_score"],), (torch.ones_like(wide["target_score"]),))
    subtracted = (grad * expected["out"]).sum(-1).norm().item() if options.get("gate") == "softmax" else 0
    floors = {
        "target_score": (grad * slopes).norm().item(),
        "source_score": subtracted,
        "edge_score": subtracted,
    }
    for name, value in expected.items():
        assert_matches(actual[name], value, dtype, name, max(floors.get(name, 0), 1))
    return actual


@pytest.mark.parametrize("gate", GATES)
def test_reference_and_coefficients_follow_the_formula(gate):
    graph = ff.Graph.bipartite(random_edges(7, 30, targets=9)[0], 7, 10)
    values, a, b, e = make_inputs(graph, (3, 2), torch.float64, ["edge_score"]).values()
    sources, targets = graph.edge_index
    gates, expected = a[targets] + b[sources] + e, values.new_zeros(10, 3, 2)
    for node in range(10):
        own = targets == node
        z = gates[own]
        special = {"softmax": z.where(z > 0, 0.3 * z).softmax(0), "identity": z}
        gates[own] = special[gate] if gate in special else getattr(z, gate)()
        expected[node] = torch.einsum(
            "eh,e,ehc->hc", gates[own], graph.weights(z.dtype)[own], values[sources[own]]
        )
    options = {"gate": gate, "negative_slope": 0.3}
    assert_matches(
        ff.gated_aggregate(values, graph, a, b, edge_score=e, backend="reference", **options), expected
    )
    assert_matches(ff.gate_coefficients(graph, a, b, edge_score=e, **options), gates)
    assert_matches(ff.gate_coefficients(graph, a[:, 1], b[:, 1], edge_score=e[:, 1], **options), gates[:, 1])
    assert torch.autograd.gradcheck(
        lambda a, b, e: ff.gate_coefficients(graph, a, b, edge_score=e + 0.001, **options),
        [score.requires_grad_() for score in (a, b, e)],
        fast_mode=True,
    )


def test_one_head_of_tanh_is_fa_aggregate(target):
    graph = ff.Graph(*AWKWARD["directed"]).to(target.device)
    x, gate = (torch.randn(rows, 8, device=target.device) for rows in (graph.num_nodes, 2))
    torch.manual_seed(5)
    expected = ff.fa_aggregate(x, graph, gate, dropout=0.3, backend=target.backend)
    assert_matches(layer(graph, x, *(gate @ x.T), dropout=0.3, backend=target.backend), expected)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("shape", [(8,), (3, 5)], ids=str)
def test_every_gate(target, gate, shape):
    graph = ff.Graph(*with_hubs(9, 40 if target.is_slow else 600))
    check(graph, target, shape, gate=gate, extras=EXTRAS, dropout=0.3)
    if not target.is_slow:
        check(graph, target, shape, gate=gate)


@pytest.mark.parametrize("name", [name for name in AWKWARD if name != "hubs"])
def test_awkward_graphs(target, name):
    graph = ff.Graph(*AWKWARD[name], self_loops=False)
    check(graph, target, gate="softmax", extras=EXTRAS, dropout=0.5, negative_slope=-0.5)


@pytest.mark.parametrize(("sources", "targets"), [(3, 20), (20, 3), (0, 4), (4, 0)])
def test_bipartite(target, sources, targets):
    edge_index = random_edges(sources, 30 * bool(sources * targets), targets=targets)[0]
    check(ff.Graph.bipartite(edge_index, sources, targets), target, gate="softmax", extras=["edge_score"])


@pytest.mark.parametrize("dtype", FEATURE_DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", [(4, 16), (8, 8), (4, 8), (16, 8), (6, 8), (6, 16), (6, 32), (19, 1), (2, 263)], ids=str
)
def test_heads_widths_and_dtypes(target, shape, dtype):
    if target.is_slow and (
        shape not in ((4, 16), (2, 263)) or (target.backend == "triton" and dtype is not torch.float16)
    ):
        pytest.skip("too slow without a GPU; the others take the same paths")
    edges = random_edges(4, 9) if target.is_slow else with_hubs(30, 300)
    check(ff.Graph(*edges), target, shape, dtype, EXTRAS, gate="softmax", dropout=0.2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("gate", ["sigmoid", "softmax"])
def test_hub_of_degree_100000(target, gate, dtype):
    if target.is_slow:
        pytest.skip("too slow without a GPU; smaller hubs take the same path")
    check(ff.Graph(*star(100_000)), target, dtype=dtype, extras=["edge_score"], gate=gate, dropout=0.1)


@pytest.mark.parametrize("gate", GATES)
def test_scores_of_ten_thousand(target, gate):
    def arrange(name, tensor):
        return tensor + 1e4 * torch.randint_like(tensor, -1, 2) if "score" in name else tensor

    graph = ff.Graph(*(random_edges(6, 30) if target.is_slow else with_hubs(30, 300)), normalize=False)
    check(graph, target, extras=["edge_score"], arrange=arrange, gate=gate, negative_slope=0.25)


@pytest.mark.parametrize("mask", [-torch.inf, -1e30])
def test_a_very_low_edge_score_masks_the_edge(target, mask):
    graph = ff.Graph.bipartite(torch.tensor([[0, 1, 0, 1], [0, 0, 1, 1]]), 2, 2, normalize=False).to(
        target.device
    )
    inputs = make_inputs(graph, (4,), torch.float32)
    inputs["edge_score"] = inputs["values"].new_tensor([0, mask, mask, mask])
    values = inputs["values"]
    for backend in (target.backend, "reference"):
        found = results(graph, inputs, torch.ones_like(values), gate="softmax", backend=backend)
        assert_matches(found["out"], torch.stack([values[0], values.mean(0) * (mask > -torch.inf)]))
        assert all(value.isfinite().all() for value in found.values())


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("negative_slope", [0.2, -1.0])
def test_an_infinite_exponent_makes_its_row_nan(target, name, negative_slope):
    edge_index = torch.tensor([[0, 1, 2, 2], [0, 0, 0, 1]], device=target.device)
    graph = ff.Graph.bipartite(edge_index, 3, 2, normalize=False)
    inputs = make_inputs(graph, (2, 3), torch.float32, ["edge_score"])
    inputs[name][0, 1] = torch.inf * negative_slope
    for backend in (target.backend, "reference"):
        out = layer(graph, **inputs, gate="softmax", negative_slope=negative_slope, backend=backend)
        assert out[0, 1].isnan().all() and out.isfinite().sum() == out.numel() - 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [3, 20, 64])
def test_the_softmax_gradients_do_not_inherit_the_rounding_of_the_output(target, dtype, width):
    """Values with a large mean, and one source for many targets, magnify any error in G·out."""
    targets = 4 if target.is_slow else 500
    edge_index = torch.cartesian_prod(torch.arange(2), torch.arange(targets)).T
    graph = ff.Graph.bipartite(edge_index, 2, targets, normalize=False).to(target.device)
    inputs = make_inputs(graph, (2, width), dtype, ["edge_score"])
    inputs["values"] += 4
    grad = torch.randn(targets, 2, width).to(target.device, dtype)
    options = {"gate": "softmax", "dropout": 0.4}
    actual = results(graph, inputs, grad, backend=target.backend, **options)
    wide = {name: value.double() for name, value in inputs.items()}
    expected = results(graph, wide, grad.double(), backend="reference", **options)
    terms = (grad * expected["out"]).sum(-1).norm().item()
    for name in ("source_score", "edge_score"):
        assert_matches(actual[name], expected[name], torch.float32, name, floor=terms)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("absent", [SCORES[:1], SCORES[1:2], SCORES[:2], SCORES], ids="+".join)
def test_a_score_that_is_none_counts_as_zero(target, gate, absent):
    if target.is_slow and gate not in ("identity", "softmax"):
        pytest.skip("too slow without a GPU; the others take the same paths")
    graph = ff.Graph(*with_hubs(5, 35 if target.is_slow else 600)).to(target.device)
    inputs, grad = make_inputs(graph, (2, 5), torch.float32, EXTRAS), torch.randn(5, 2, 5).to(target.device)
    given = {name: value for name, value in inputs.items() if name not in absent}
    zeroed = {name: value.double() * (name in given) for name, value in inputs.items()}
    options = {"gate": gate, "dropout": 0.3}
    expected = results(graph, zeroed, grad.double(), backend="reference", **options)
    for backend in (target.backend, "reference"):
        for name, value in results(graph, given, grad, backend=backend, **options).items():
            assert_matches(value, expected[name], name=name, floor=1)
    scores = dict.fromkeys(SCORES) | {name: given[name] for name in SCORES if name in given}
    if absent == SCORES:
        with pytest.raises(ValueError, match="all are None"):
            ff.gate_coefficients(graph, **scores, gate=gate)
    else:
        gates = ff.gate_coefficients(graph, **scores, gate=gate)
        assert_matches(
            gates, ff.gate_coefficients(graph, **{name: zeroed[name] for name in SCORES}, gate=gate)
        )
        assert gates.data_ptr() != inputs["edge_score"].data_ptr()


@pytest.mark.parametrize("gate", ["tanh", "softmax"])
def test_rows_whose_edges_are_all_dropped(target, gate):
    found = check(ff.Graph(*random_edges(6, 20)), target, extras=EXTRAS, gate=gate, dropout=1.0)
    assert not any(value.any() for value in found.values())


def test_each_head_drops_its_own_edges():
    graph, ones = ff.Graph(torch.zeros(2, 0, dtype=torch.long), 20_000), torch.ones(20_000, 2)
    kept = ff.gated_aggregate(ones.unsqueeze(2), graph, ones, ones, gate="softmax", dropout=0.25).squeeze(2)
    assert (kept.mean(0) - 1).abs().max() < 0.02 and kept.T.corrcoef()[0, 1].abs() < 0.03


def test_strided_and_misaligned_inputs(target):
    def strided(_, tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    def misaligned(_, tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    for arrange in (strided, misaligned):
        check(ff.Graph(*random_edges(6, 20)), target, extras=EXTRAS, arrange=arrange, gate="softmax")


@pytest.mark.parametrize("shape", [(4, 16), (8, 8), (4, 8), (3, 32)], ids=str)
def test_a_graph_large_enough_for_prefetching_and_streaming(target, shape):
    if target.is_slow:
        pytest.skip("too slow without a GPU")
    check(ff.Graph(*random_edges(17_000, 30_000)), target, shape, extras=["edge_score"], gate="softmax")


def test_any_graph_and_options(target):
    @settings(max_examples=4 if target.is_slow or target.backend == "triton" else 80)
    @given(st.integers(1, 24), st.integers(1, 24), st.integers(0, 12 if target.is_slow else 120), st.data())
    def agrees(sources, targets, edges, data):
        def one_of(*choices):
            return data.draw(st.sampled_from(choices))

        edge_index = random_edges(sources, edges, targets=targets)[0]
        graph = ff.Graph.bipartite(edge_index, sources, targets, normalize=one_of(True, False, "mean"))
        shape = (*one_of((), *([heads] for heads in (1, 2, 3, 4, 8, 9, 16))), data.draw(st.integers(1, 40)))
        extras = [name for name in EXTRAS if one_of(False, True)]
        options = {
            "gate": one_of(*GATES),
            "dropout": one_of(0.0, 0.5, 0.9),
            "negative_slope": one_of(0.2, 0, 1),
        }
        check(graph, target, shape, one_of(*FEATURE_DTYPES), extras, **options)

    agrees()


@pytest.mark.parametrize("gate", GATES)
def test_gradcheck(target, gate):
    graph = ff.Graph(*random_edges(5, 9)).to(target.device)
    # The offset keeps the scores off the relus' kink.
    inputs = [
        (t + 0.001).requires_grad_() for t in make_inputs(graph, (2, 2), torch.float64, EXTRAS).values()
    ]

    def function(*leaves):
        return layer(graph, *leaves, gate=gate, dropout=0.3, backend=target.backend)

    assert torch.autograd.gradcheck(function, inputs, fast_mode=target.is_slow)
    assert target.is_slow or torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_each_gradient_alone_and_none(target):
    graph = ff.Graph(*random_edges(5, 9)).to(target.device)
    inputs, options = make_inputs(graph, (2, 4), torch.float64, EXTRAS), {"gate": "softmax"}
    grad = torch.randn_like(inputs["values"])
    expected = results(graph, inputs, grad, backend="reference", **options)
    assert_matches(layer(graph, **inputs, backend=target.backend, **options), expected["out"])
    for name in [] if target.is_slow else inputs:
        leaf = inputs[name].clone().requires_grad_()
        out = layer(graph, **inputs | {name: leaf}, backend=target.backend, **options)
        assert_matches(torch.autograd.grad(out, leaf, grad)[0], expected[name], floor=1)


def test_threads_and_visiting_order_change_no_bit(target):
    nodes, edges, hub = (5, 8, 35) if target.is_slow else (3000, 40_000, 3000)
    edge_index = torch.cat([random_edges(nodes, edges)[0], with_hubs(5, hub)[0][:, : 2 * hub]], 1)
    graph = ff.Graph(edge_index.to(target.device), nodes)
    inputs = make_inputs(graph, (3, 8), torch.float32, EXTRAS)
    options = {"gate": "softmax", "dropout": 0.3, "backend": target.backend}
    first = results(graph, inputs, inputs["values"], **options)
    visit_in_order(graph, torch.randperm(nodes, device=target.device))
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 2)
    try:
        second = results(graph, inputs, inputs["values"], **options)
    finally:
        torch.set_num_threads(threads)
    for name, value in first.items():
        assert torch.equal(second[name], value), name


@pytest.mark.parametrize("gate", GATES)
def test_a_nan_stays_in_its_head_and_among_its_neighbours(target, gate):
    graph = ff.Graph(torch.tensor([[0, 1, 2], [1, 2, 0]], device=target.device), 3, self_loops=False)
    inputs = make_inputs(graph, (3, 3), torch.float32)
    inputs["source_score"][0, 0] = inputs["values"][1, 2, 0] = torch.nan
    out = layer(graph, **inputs, gate=gate, backend=target.backend)
    assert out.isnan().nonzero().tolist() == [[1, 0, 0], [1, 0, 1], [1, 0, 2], [2, 2, 0]]


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_no_heads_or_no_channels(shape):
    graph = ff.Graph(*random_edges(4, 6))
    inputs = make_inputs(graph, shape, torch.float32)
    found = results(graph, inputs, inputs["values"], gate="softmax", dropout=0.5)
    assert found["out"].shape == (4, *shape) and not found["source_score"].any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"values": torch.ones(3, 2, 8)}, ValueError, r"values must have shape \(4, H, C\) or \(4, C\)"),
        ({"values": torch.ones(4, 2, 2, 8)}, ValueError, "values must have shape"),
        ({"values": torch.ones(4, 2, 8).long()}, TypeError, "values must be float32"),
        ({"values": torch.ones(4, 2, 8, device="meta")}, ValueError, "values is on meta"),
        ({"values": torch.ones(4, 2, 1).expand(4, 2, 2**20)}, ValueError, "values has 2,097,152 channels"),
        ({"graph": torch.ones(2, 3).long()}, TypeError, "graph must be a Graph"),
        ({"target_score": torch.ones(4)}, ValueError, r"target_score must have shape \(4, 2\)"),
        ({"target_score": 0.0}, TypeError, "target_score must be a tensor"),
        ({"source_score": torch.ones(4, 3)}, ValueError, r"source_score must have shape \(4, 2\)"),
        ({"source_score": torch.ones(4, 2).double()}, TypeError, "source_score must have dtype"),
        ({"source_score": torch.ones(4, 2, device="meta")}, ValueError, "source_score is on meta"),
        ({"edge_score": torch.ones(1, 2)}, ValueError, r"edge_score must have shape \(5, 2\).*loops"),
        ({"gate": "gelu"}, ValueError, "gate must be one of .* got 'gelu'"),
        ({"gate": torch.ones(2, 8)}, ValueError, "gate must be one of .* got Tensor"),
        ({"negative_slope": float("nan")}, ValueError, "negative_slope must be finite"),
        ({"dropout": 2}, ValueError, "dropout must be between"),
        ({"backend": "gpu"}, ValueError, "backend must be None or one of"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    scores = {"target_score": torch.ones(4, 2), "source_score": torch.ones(4, 2)}
    arguments = {"graph": ff.Graph(torch.tensor([[0], [1]]), 4), **scores} | changes
    with pytest.raises(error, match=message):
        ff.gated_aggregate(**{"values": torch.ones(4, 2, 8)} | arguments)
    if not changes.keys() & {"values", "dropout", "backend"}:
        with pytest.raises(error, match="must"):
            ff.gate_coefficients(**arguments)

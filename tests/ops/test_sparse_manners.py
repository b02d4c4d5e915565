"""How the sparse ops behave under torch's transforms, on other streams, and on bad arguments."""

import gc
import time
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fastfagcn as ff
from fastfagcn.graph.conventions import Conventions
from fastfagcn.ops.graph_handle import TracedGraph
from tests.graphs import AWKWARD, both_ways, random_edges, with_hubs
from tests.tolerance import assert_matches
from tests.wrapped import Wrapped


@pytest.fixture
def case(device):
    graph = ff.Graph(*AWKWARD["hubs"]).to(device)
    return graph, *(torch.randn(rows, 8, device=device, requires_grad=True) for rows in (graph.num_nodes, 2))


def with_gradients(out, *inputs):
    return out, *torch.autograd.grad(out.square().sum(), inputs)


def assert_all_match(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert_matches(got, wanted)


def attend(x, graph, **options):
    heads = x.unflatten(1, (2, -1))
    return ff.gated_aggregate(heads, graph, x[:, :2], -x[:, :2], gate="softmax", **options).flatten(1)


def all_ops(x, graph, gate, scalar):
    trained = graph.with_weights(ff.fa_coefficients(x, graph, gate))
    out = ff.fa_aggregate(x, trained, gate, scalar, x, scalar * 2) + ff.fa_aggregate(
        x, graph, gate, x0=x, eps=0.1
    )
    heads, gates = out.unflatten(1, (2, -1)), ff.gate_coefficients(graph, x[:, :2], x[:, 2:4], gate="softmax")
    out = ff.gated_aggregate(heads, trained, x[:, :2], x[:, 2:4], gate="softmax", edge_score=gates).flatten(1)
    batch = ff.spmm(torch.stack([x, out]), trained, transpose=True)
    return ff.frequency_filter(out, graph, 0.2, "high") + batch.sum(0)


@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", None), ("inductor", True)])
def test_compiles_whole_and_serves_many_graphs(device, backend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(all_ops, fullgraph=True, backend=backend, dynamic=dynamic)
    sizes = range(11, 31 if backend == "aot_eager" else 13)
    makers = [lambda n: random_edges(n, 3 * n)]
    if backend == "aot_eager":
        makers += [lambda n: both_ways(*random_edges(n, 2 * n)), lambda n: with_hubs(n, 30 * n + 200)]
    for nodes in sizes:  # more than torch's limit on recompiling, which raises under fullgraph
        graph = ff.Graph(*makers[nodes % len(makers)](nodes)).to(device)
        options = {"dtype": torch.float64, "device": device, "requires_grad": True}
        x, gate, scalar = (torch.randn(size, **options) for size in ((nodes, 8), (2, 8), (1,)))
        runs = [with_gradients(f(x, graph, gate, scalar), x, gate, scalar) for f in (compiled, all_ops)]
        assert_all_match(*runs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_dropout_mask(case, reentrant):
    graph, x, gate = case
    gradients = []
    for wrap in (lambda f, *a: f(*a), lambda f, *a: checkpoint(f, *a, use_reentrant=reentrant)):
        torch.manual_seed(3)
        x.grad = None
        wrap(
            lambda x: attend(ff.fa_aggregate(x, graph, gate, dropout=0.5), graph, dropout=0.5), x
        ).square().sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)
    assert not torch.equal(*(ff.fa_aggregate(x, graph, gate, dropout=0.5) for _ in range(2)))


def test_functional_transforms(device):
    graph = ff.Graph(*random_edges(5, 9)).to(device)
    x, gate = (torch.randn(rows, 2, dtype=torch.float64, device=device) for rows in (5, 2))

    def layer(x):
        return attend(ff.spmm(ff.fa_aggregate(x, graph, gate, x0=x, eps=0.3), graph), graph)

    jacobian = torch.autograd.functional.jacobian(layer, x)
    assert_matches(torch.func.jacrev(layer)(x), jacobian)
    assert_matches(torch.autograd.functional.jacobian(layer, x, vectorize=True), jacobian)
    assert_matches(torch.vmap(layer)(torch.stack([x, -x]))[1], layer(-x))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, torch.ones_like(x)))).tangent
    assert_matches(tangent, jacobian.sum((2, 3)))


def test_create_graph_when_weights_depend_on_x(case):
    graph, x, gate = case
    x, gate = x.double(), gate.double()
    loss = all_ops(x, graph, gate, x[0, :1]).square().sum()
    assert_all_match(
        torch.autograd.grad(loss, (x, gate), create_graph=True), torch.autograd.grad(loss, (x, gate))
    )


def test_autocast_keeps_the_dtype_of_x(case, device):
    graph, x, gate = case
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(ff.fa_aggregate(x, graph, gate), ff.fa_aggregate(x.detach(), graph, gate))
        out = ff.fa_aggregate(x.bfloat16(), graph, gate, x0=x, eps=0.1)
        attended = ff.gated_aggregate(x, graph, out[:, 0], out[:, 1], gate="softmax")
    assert out.dtype == torch.bfloat16 and attended.dtype == torch.float32
    assert with_gradients(out, gate)[1].dtype == torch.float32


def test_inputs_are_untouched_and_the_output_may_be_changed(case):
    graph, x, gate = case
    before = x.detach().clone()
    out = ff.fa_aggregate(x, graph, gate, x0=x, eps=1.0).mul_(2)
    first, second = (torch.autograd.grad(out.sum(), x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second) and torch.equal(x, before)


def test_the_last_backward_pass_agrees_with_those_that_keep_the_graph(case):
    graph, x, gate = case
    loss = ff.fa_aggregate(x, graph, gate).square().sum()
    kept, last = (torch.autograd.grad(loss, x, retain_graph=keeps)[0] for keeps in (True, False))
    assert torch.equal(kept, last) and kept.data_ptr() != last.data_ptr()


@pytest.mark.parametrize(
    "pack",
    [lambda t: t, torch.clone, torch.detach, lambda t: torch.stack([t, t], -1)[..., 0]],
    ids=["same", "copy", "alias", "strided"],
)
def test_what_a_saved_tensor_hook_holds_is_only_read(case, pack):
    graph, x, gate = case
    held = []

    def keep(tensor):
        held.append((pack(tensor), tensor.detach().clone()))
        return held[-1][0]

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        out = ff.fa_aggregate(x, graph, gate)
    found, expected = (
        torch.autograd.grad(o.square().sum(), x)[0] for o in (out, ff.fa_aggregate(x, graph, gate))
    )
    assert torch.equal(found, expected) and all(torch.equal(*pair) for pair in held)


def test_saved_tensors_never_change(case):
    graph, x, gate = case
    out = ff.fa_aggregate(x, graph, gate)
    saved = [(tensor, tensor.clone()) for tensor in out.grad_fn.saved_tensors if tensor is not None]
    out.sum().backward()
    assert len(saved) == 5 and all(torch.equal(*pair) for pair in saved)


def test_a_traced_graph_gives_what_a_graph_does_to_the_second_derivative():
    edge_index, nodes = AWKWARD["hubs"]
    x, gate, scalar = (torch.randn(size).double().requires_grad_() for size in ((nodes, 4), (2, 4), 1))
    runs = []
    for graph in (
        TracedGraph(edge_index, Conventions(True, True), nodes, None, -1),
        ff.Graph(edge_index, nodes),
    ):
        out = all_ops(x, graph, gate, scalar)
        (first,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        runs.append([out, *with_gradients(first, x, gate, scalar), graph.weights(torch.float64)])
    assert_all_match(*runs)


def test_a_float32_eps_gets_a_finite_gradient_from_float16_features():
    graph, x = ff.Graph(*random_edges(50, 100)), torch.full((50, 8), 30.0, dtype=torch.float16)
    eps = torch.tensor(0.5, requires_grad=True)
    for out in (ff.frequency_filter(x, graph, eps), ff.fa_aggregate(x, graph, x[:2], x0=x, eps=eps)):
        assert torch.autograd.grad(out, eps, x)[0] == 50 * 8 * 900


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(3, 8)}, ValueError, r"x must have shape \(4, F\)"),
        ({"x": torch.ones(4, 1, 8)}, ValueError, r"x must have shape \(4, 4, F\)"),
        ({"x": torch.ones(4)}, ValueError, "x must have shape"),
        ({"x": torch.ones(4, 8).long()}, TypeError, "x must be float32"),
        ({"x": torch.ones(4, 8).to_sparse()}, TypeError, "x must be a dense"),
        ({"x": torch.ones(4, 8, device="meta")}, ValueError, "x is on meta, but graph is on cpu"),
        ({"x": torch.ones(4, 1).expand(4, 2**21)}, ValueError, "x has 2,097,152 channels"),
        ({"graph": torch.ones(2, 3).long()}, TypeError, "graph must be a Graph"),
        ({"gate": torch.ones(16)}, ValueError, r"gate must have shape \(2, 8\)"),
        ({"gate": torch.ones(2, 8).double()}, TypeError, "gate must have dtype"),
        ({"gate": torch.ones(2, 8, device="meta")}, ValueError, "gate is on meta"),
        ({"bias": torch.ones(2)}, ValueError, "bias must have one element"),
        ({"bias": 0.5}, TypeError, "bias must be a tensor"),
        ({"x0": torch.ones(3, 8)}, ValueError, "x0 must have shape"),
        ({"x0": torch.ones(4, 8).half()}, TypeError, "x0 must have dtype"),
        ({"eps": 0.1}, ValueError, "x0 is needed"),
        ({"eps": torch.ones(2)}, ValueError, "eps must have one element"),
        ({"eps": "0.1"}, TypeError, "eps must be a number"),
        ({"dropout": 1.5}, ValueError, "dropout must be between"),
        ({"dropout": float("nan")}, ValueError, "dropout must be between"),
        ({"backend": "gpu"}, ValueError, "backend must be None or one of"),
        ({"backend": "cuda"}, ValueError, "backend 'cuda'"),
    ],
)
def test_bad_arguments_are_named_and_the_next_call_works(changes, error, message):
    good = {"x": torch.ones(4, 8), "graph": ff.Graph(*random_edges(4, 6)), "gate": torch.ones(2, 8)}
    with pytest.raises(error, match=message):
        ff.fa_aggregate(**good | changes)
    assert ff.fa_aggregate(**good).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "triton"])
def test_capture_keeps_the_graph_alive_and_draws_new_masks(backend):
    graph = ff.Graph(*AWKWARD["hubs"]).to("cuda")
    x, gate = (torch.randn(rows, 8, device="cuda", requires_grad=True) for rows in (graph.num_nodes, 2))

    def step(graph):
        outs = [attend(ff.fa_aggregate(x, graph, gate, backend=backend), graph, backend=backend)]
        outs.append(ff.fa_aggregate(x, graph, gate, dropout=0.5, backend=backend))
        return [t.detach() for t in (*with_gradients(outs[0], x, gate), outs[1])]

    expected = step(graph)
    recording = torch.cuda.CUDAGraph()
    with torch.cuda.graph(recording):
        recorded = step(graph)
    watched = weakref.ref(graph.incoming.neighbors)
    del graph
    gc.collect()
    ff.Graph(*AWKWARD["directed"]).to("cuda")  # which frees what no CUDA graph needs
    litter = [torch.full((size,), -1, dtype=torch.int32, device="cuda") for size in (41, 2300) * 50]
    recording.replay()
    first_mask = recorded[3].clone()
    recording.replay()
    assert all(map(torch.equal, recorded[:3], expected[:3])) and not torch.equal(first_mask, recorded[3])
    assert all((block == -1).all() for block in litter)

    del recording
    for _ in range(200):  # the driver reports the end of a CUDA graph from another thread
        torch.cuda.synchronize()
        ff.Graph(*AWKWARD["directed"]).to("cuda")
        if watched() is None:
            break
        time.sleep(0.01)
    assert watched() is None


@pytest.mark.gpu
def test_a_graph_may_be_dropped_while_another_stream_uses_it():
    edge_index, nodes = random_edges(50_000, 1_000_000)
    edge_index, x, stream = edge_index.cuda(), torch.randn(nodes, 32, device="cuda"), torch.cuda.Stream()
    expected = ff.spmm(x, ff.Graph(edge_index, nodes))
    graph = ff.Graph(edge_index, nodes)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        out = ff.spmm(x, graph)
    del graph
    for _ in range(8):
        edge_index = torch.zeros(1_050_000, dtype=torch.int32, device="cuda")
    stream.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "triton"])
def test_features_beyond_two_to_the_31_elements(backend):
    nodes, width = 2**23 + 64, 256
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of GPU memory")
    tail = random_edges(64, 500)[0].cuda()
    x = torch.zeros(nodes, width, dtype=torch.bfloat16, device="cuda")
    x[-64:] = torch.randn(64, width)
    gate, results = torch.randn(2, width, device="cuda") / 16, []
    for rows in (x, x[-64:]):
        rows = rows.detach().requires_grad_()
        out = ff.fa_aggregate(rows, ff.Graph(tail + len(rows) - 64, len(rows)), gate, backend=backend)
        results.append(
            [t[-64:].clone() for t in (out.detach(), *torch.autograd.grad(out, rows, rows.detach()))]
        )
    del x, out, rows
    torch.cuda.empty_cache()
    assert all(map(torch.equal, *results))


def test_zero_gradients_that_have_no_memory(case):
    graph, x, gate = case
    for out in (ff.fa_aggregate(x, graph, gate), ff.spmm(x, graph), ff.edge_dot(x, x, graph)):
        (gradient,) = torch.autograd.grad(out.sgn().sum(), x)
        assert not gradient.any()
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert not ff.spmm(zeros, graph).any() and not ff.edge_dot(x, zeros, graph).any()
    weights = x.new_ones(graph.num_edges, requires_grad=True)
    out = ff.spmm(x, graph.with_weights(weights), transpose=True)
    assert not torch.autograd.grad(out.sgn().sum(), weights)[0].any()


def test_a_tensor_subclass_in_any_place():
    graph, x, gate = ff.Graph(*random_edges(6, 20)), torch.randn(6, 8), torch.randn(2, 8)
    expected = ff.fa_aggregate(x, graph, gate, x0=x, eps=1.0)
    assert torch.equal(ff.fa_aggregate(x, graph, Wrapped(gate), x0=x, eps=1.0), expected)
    assert torch.equal(ff.fa_aggregate(x, graph, gate, x0=Wrapped(x), eps=1.0), expected)
    assert torch.equal(ff.edge_dot(Wrapped(x), x, graph), ff.edge_dot(x, x, graph))


def test_weights_that_were_resized_are_refused():
    graph = ff.Graph(*random_edges(6, 20))
    weights = torch.nn.Parameter(torch.ones(graph.num_edges))
    graph = graph.with_weights(weights)
    weights.data = torch.ones(3)
    with pytest.raises(ValueError, match="edge_weight has 3 values"):
        ff.spmm(torch.ones(6, 2), graph)


def test_an_exported_program_refuses_other_dtypes():
    graph = ff.Graph(*random_edges(6, 20), torch.rand(20))

    class Layer(torch.nn.Module):
        def forward(self, x, gate, x0, right, smoothed, attended):
            out = ff.fa_aggregate(x, graph, gate, x0=x0, eps=1.0)
            return out, ff.edge_dot(out, right, graph), ff.spmm(smoothed, graph), attend(attended, graph)

    inputs = [torch.randn(rows, 8) for rows in (6, 2, 6, 6, 6, 6)]
    program = torch.export.export(Layer(), tuple(inputs)).module()
    for changed, tensor in enumerate(inputs):
        with pytest.raises(TypeError, match="dtype"):
            program(*inputs[:changed], tensor.double(), *inputs[changed + 1 :])
    assert all(map(torch.equal, program(*inputs), Layer()(*inputs)))


@pytest.mark.parametrize("change", [lambda data: data[:1], torch.Tensor.half])
def test_a_parameter_that_was_swapped_since_the_forward_pass_is_refused(change):
    graph, x = ff.Graph(*random_edges(6, 20)), torch.nn.Parameter(torch.randn(6, 8))
    outs = ff.fa_aggregate(x, graph, torch.ones(2, 8)), ff.gated_aggregate(x, graph, *torch.ones(2, 6))
    x.data = change(x.data)
    for out in outs:
        with pytest.raises(RuntimeError, match="has changed its shape, dtype or device"):
            out.sum().backward()


def test_options_that_would_be_misread_are_refused_and_mixed_scores_are_served():
    graph, x = ff.Graph(*random_edges(6, 20)), torch.randn(2, 6, 2)
    with pytest.raises(ValueError, match="backend must be"):
        ff.fa_coefficients(x, graph, x[0, :2], backend="fast")
    with pytest.raises(ValueError, match="normalize must be True or False"):
        ff.FAConv(2, normalize="mean")
    assert ff.gate_coefficients(graph, x[0], x[1].bfloat16()).dtype is torch.float32

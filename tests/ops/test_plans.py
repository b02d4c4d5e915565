"""A plan is made once for each signature, and nothing that happens afterwards can make it wrong."""

import copy
import multiprocessing
import pickle
import weakref
from unittest.mock import patch

import pytest
import torch

import fastfagcn as ff
from fastfagcn.ops import plans
from tests.graphs import random_edges, with_hubs
from tests.tolerance import assert_matches

OPS = {
    "spmm": lambda x, graph, **options: ff.spmm(x, graph, **options),
    "edge_dot": lambda x, graph, **options: ff.edge_dot(x, x, graph, **options),
    "fa_aggregate": lambda x, graph, **options: ff.fa_aggregate(x, graph, x[:2] / 8, None, x, 0.3, **options),
    "gated_aggregate": lambda x, graph, **options: ff.gated_aggregate(x, graph, x[:, 0], x[:, 1], **options),
}


@pytest.fixture(params=OPS)
def op(request):
    with patch.object(plans, "PLANS", {}):
        yield OPS[request.param]


@pytest.fixture
def graph(device):
    return ff.Graph(*random_edges(9, 30)).to(device)


@pytest.fixture
def x(device):
    return torch.nn.Parameter(torch.randn(9, 4, device=device))


def step(op, x, graph, **options):
    out = op(x, graph, **options)
    return out, *torch.autograd.grad(out, x, torch.ones_like(out))


def assert_right(op, x, graph):
    expected = step(op, x.detach().double().requires_grad_(), graph, backend="reference")
    for found, wanted in zip(step(op, x, graph), expected, strict=True):
        assert_matches(found, wanted, x.dtype)


def test_one_plan_serves_both_passes_and_every_graph_of_the_same_sizes(op, x, graph):
    assert_right(op, x, graph)
    (plan,) = plans.PLANS.values()
    flipped = ff.Graph(graph.edge_index.flip(0), 9)
    for other in (graph, flipped, copy.deepcopy(graph), pickle.loads(pickle.dumps(flipped))):
        assert_right(op, x, other)
    assert list(plans.PLANS.values()) == [plan]


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.detach().mul_(-2),
        lambda x: setattr(x, "data", x.data.repeat(1, 9)),
        lambda x: setattr(x, "data", x.data[:, :2]),
        lambda x: setattr(x, "data", x.data.double()),
        lambda x: setattr(x, "data", x.data.t().contiguous().t()),
        lambda x: x.requires_grad_(False).resize_(9, 3).requires_grad_(),
    ],
    ids=["written", "wider", "narrower", "dtype", "strides", "resized"],
)
def test_an_edited_tensor_is_planned_as_it_now_is(op, x, graph, edit):
    step(op, x, graph)
    edit(x)
    assert_right(op, x, graph)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:8], "must have shape"),
        (lambda x: x.long(), "must be float32"),
        (lambda x: torch.empty(x.shape, device="meta"), "is on meta"),
    ],
    ids=["rows", "dtype", "device"],
)
def test_a_warm_plan_lets_no_bad_tensor_through(op, x, graph, change, message):
    op(x.detach(), graph)
    for _ in range(2):  # A call that fails must leave no plan either.
        with pytest.raises((TypeError, ValueError), match=message):
            op(change(x.detach()), graph)


def test_other_graphs_and_weights_are_noticed(op, x, graph, device):
    weights = torch.rand(graph.num_edges, device=device)
    for other in (
        graph,
        graph.without_weights(),
        graph.with_weights(weights),
        ff.Graph(*random_edges(9, 70)),
    ):
        assert_right(op, x, other.to(device))
    with pytest.raises(ValueError, match="must have shape"):
        op(x, ff.Graph(graph.edge_index, 10))


def test_weights_that_are_resized_after_planning_are_refused(x, graph):
    weights = torch.nn.Parameter(torch.ones(graph.num_edges, device=x.device))
    out = ff.spmm(x, graph := graph.with_weights(weights))
    weights.data = weights.data[:3]
    with pytest.raises(ValueError, match="edge_weight has 3 values"):
        ff.spmm(x, graph)
    with pytest.raises(RuntimeError, match="has changed its shape"):
        out.sum().backward()


@pytest.mark.parametrize("unpack", [lambda t: t[:1], lambda t: t.double()], ids=["shape", "dtype"])
def test_the_backward_pass_refuses_what_a_hook_has_changed(op, x, graph, unpack):
    graph = graph.with_weights(torch.ones(graph.num_edges, device=x.device))
    step(op, x, graph)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, unpack):
        out = op(x, graph)
    with pytest.raises(RuntimeError, match="has changed its shape, dtype or device"):
        out.sum().backward()


def test_tuning_and_threads_change_no_bit(op, device):
    graph = ff.Graph(*with_hubs(3000, 20_000)).to(device)
    x, threads = torch.randn(3000, 8, device=device, requires_grad=True), torch.get_num_threads()
    expected = step(op, x, graph)
    torch.set_num_threads(threads + 2)
    try:
        assert all(map(torch.equal, step(op, x, graph.tune(2**20)), expected))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_plan_made_without_gradients_does_not_spoil_training(op, x, graph, mode):
    for _ in range(2):
        with mode():
            assert not op(x, graph).requires_grad
        assert_right(op, x, graph)


def test_any_one_input_can_be_trained_after_another(x, graph):
    inputs = [x.detach(), x[:2].detach(), x.detach() + 1, torch.tensor(0.3, device=x.device)]
    for place in range(4):
        leaves = [tensor.clone().requires_grad_(i == place) for i, tensor in enumerate(inputs)]
        outs = [
            ff.fa_aggregate(leaves[0], graph, leaves[1], None, *leaves[2:], backend=b)
            for b in (None, "reference")
        ]
        torch.testing.assert_close(*[torch.autograd.grad(out.sum(), leaves[place]) for out in outs])


def test_what_autocast_allowed_is_refused_outside_it(x, graph, device):
    with torch.autocast(device, torch.bfloat16):
        ff.fa_aggregate(x, graph, x[:2].bfloat16())
    with pytest.raises(TypeError, match="gate must have dtype"):
        ff.fa_aggregate(x, graph, x[:2].bfloat16())


def test_plans_are_bounded_and_hold_no_tensor(op, monkeypatch):
    monkeypatch.setattr(plans, "MOST_PLANS", 3)
    for nodes in range(5, 13):
        graph, x = ff.Graph(*random_edges(nodes, 20)), torch.randn(nodes, 4, requires_grad=True)
        assert_right(op, x, graph)
        assert 1 <= len(plans.PLANS) <= 3
    watched = [weakref.ref(held) for held in (x, graph, graph.incoming.neighbors)]
    del x, graph
    assert not any(reference() is not None for reference in watched)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_runs_its_parents_plan(op):
    graph, x = ff.Graph(*random_edges(9, 30)), torch.randn(9, 4)
    expected = op(x, graph)

    def compare():
        torch.set_num_threads(1)  # as a DataLoader's worker does
        assert torch.equal(op(x, graph), expected) and len(plans.PLANS) == 1

    child = multiprocessing.get_context("fork").Process(target=compare, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.gpu
def test_a_plan_follows_the_graph_to_a_gpu_a_stream_and_a_capture(op):
    graph, x = ff.Graph(*random_edges(9, 30)), torch.randn(9, 4)
    on_cpu, graph, x = op(x, graph), graph.to("cuda"), x.cuda()
    expected, stream, recording = op(x, graph), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.testing.assert_close(expected.cpu(), on_cpu)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        on_stream = op(x, graph)
    with torch.cuda.graph(recording):
        recorded = op(x, graph)
    recording.replay()
    torch.cuda.synchronize()
    assert torch.equal(on_stream, expected) and torch.equal(recorded, expected) and len(plans.PLANS) == 2

"""Features with batch dimensions, (..., n, F), which take one kernel call."""

import pytest
import torch

import fastfagcn as ff
from fastfagcn.checks import accumulator_dtype
from tests.graphs import random_edges, with_hubs
from tests.tolerance import assert_matches

pytestmark = pytest.mark.usefixtures("nan_in_new_tensors")

OPS = {
    "fa_aggregate": lambda x, graph, gate, eps, **options: ff.fa_aggregate(
        x, graph, gate, eps, x[..., : graph.num_targets, :].flip(-1), eps, **options
    ),
    "spmm": lambda x, graph, gate, eps, **options: ff.spmm(x, graph, **options),
    "transposed": lambda x, graph, gate, eps, **options: ff.spmm(
        x[..., : graph.num_targets, :], graph, transpose=True, **options
    ),
    "frequency_filter": lambda x, graph, gate, eps, dropout, backend: ff.frequency_filter(
        x, graph, 0.3, "high", backend=backend
    ),
}


def make_inputs(graph, batch, width, dtype):
    wide = accumulator_dtype(dtype)
    x, gate = torch.randn(*batch, graph.num_nodes, width).to(dtype), torch.randn(2, width, dtype=wide) / width
    inputs = x, gate, torch.rand(1, dtype=wide), torch.randn(graph.num_edges, dtype=wide)
    return [tensor.to(graph.device) for tensor in inputs]


def results(op, graph, inputs, weighted, **options):
    x, gate, eps, weights = leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    torch.manual_seed(5)
    out = OPS[op](x, graph.with_weights(weights) if weighted else graph, gate, eps, **options)
    grad = (torch.arange(out.numel(), device=out.device) % 7 - 3).view(out.shape).to(out.dtype)
    return [out, *(g for g in torch.autograd.grad(out, leaves, grad, allow_unused=True) if g is not None)]


@pytest.mark.parametrize("op", OPS)
def test_the_reference_treats_each_matrix_by_itself(op):
    graph = ff.Graph(*random_edges(9, 30, targets=4), num_targets=4)
    x, gate, eps, _ = make_inputs(graph, (2, 3), 5, torch.float64)
    options = {"dropout": 0.0, "backend": "reference"}
    expected = torch.stack([OPS[op](one, graph, gate, eps, **options) for one in x.flatten(0, 1)])
    assert_matches(OPS[op](x, graph, gate, eps, **options), expected.unflatten(0, (2, 3)))
    assert_matches(
        ff.fa_coefficients(x, graph, gate, eps)[1, 2], ff.fa_coefficients(x[1, 2], graph, gate, eps)
    )


@pytest.mark.parametrize(
    ("targets", "width", "dtype", "weighted"),
    [(9, 8, torch.float32, False), (4, 3, torch.float64, True), (4, 260, torch.float16, True)],
)
@pytest.mark.parametrize("op", OPS)
def test_values_and_gradients(target, op, targets, width, dtype, weighted):
    if target.is_slow and op not in ("fa_aggregate", "transposed"):
        pytest.skip("too slow without a GPU; the others take the same paths")
    edge_index = random_edges(9, 20, targets=targets)[0]
    if not (target.is_slow and width > 8):
        edge_index = torch.cat([edge_index, with_hubs(4, 600)[0][:, :: 12 if target.is_slow else 1]], 1)
    graph = ff.Graph(edge_index.to(target.device), 9, num_targets=targets)
    inputs = make_inputs(graph, (2,) if target.is_slow else (2, 3), width, dtype)
    actual = results(op, graph, inputs, weighted, dropout=0.3, backend=target.backend)
    expected = results(op, graph, [t.double() for t in inputs], weighted, dropout=0.3, backend="reference")
    for found, wanted in zip(actual, expected, strict=True):
        assert_matches(found, wanted, dtype, floor=expected[0].norm().item() if wanted.dim() == 1 else 1)


@pytest.mark.parametrize(("batch", "nodes"), [(40, 300), (2, 5000)])
def test_the_number_of_threads_changes_no_bit(batch, nodes):
    graph = ff.Graph(*random_edges(nodes, 8 * nodes))
    inputs, threads, runs = make_inputs(graph, (batch,), 16, torch.float32), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            runs.append(results("fa_aggregate", graph, inputs, True, dropout=0.3, backend="cpu"))
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *runs))


def test_each_matrix_has_its_own_dropout_mask():
    first, second = ff.spmm(torch.ones(2, 50, 1), ff.Graph(*random_edges(50, 200)), dropout=0.5)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("op", OPS)
def test_an_empty_batch(op):
    graph = ff.Graph(*random_edges(5, 9))
    out, _, *others = results(
        op, graph, make_inputs(graph, (2, 0), 3, torch.float32), True, dropout=0.5, backend=None
    )
    assert out.shape == (2, 0, 5, 3) and not any(gradient.any() for gradient in others)


@pytest.mark.parametrize("node_dim", [-2, 0])
def test_the_layer_makes_one_call(node_dim):
    x = torch.randn(4, 3, 4, 8, requires_grad=True)
    with torch.profiler.profile() as recording:
        ff.FAConv(8, node_dim=node_dim)(x, x, random_edges(4, 9)[0])
    assert [event.name for event in recording.events()].count("FaAggregate") == 1


def test_batches_that_do_not_match_or_fit_are_refused():
    graph, x = ff.Graph(*random_edges(4, 9)), torch.ones(3, 4, 2)
    with pytest.raises(ValueError, match=r"x0 must have shape \(3, 4, 2\)"):
        ff.fa_aggregate(x, graph, x[0, :2], x0=x[0], eps=1.0)
    with pytest.raises(ValueError, match=r"right must have shape \(4, H, C\) or \(4, C\)"):
        ff.edge_dot(x, x, graph)
    with pytest.raises(ValueError, match="x has 2,147,483,648 rows"):
        ff.spmm(x[0].expand(2**29, 4, 2), graph)


def test_an_exported_program_takes_any_batch_size_and_empty_ones():
    graph = ff.Graph(*random_edges(5, 9))

    class Layers(torch.nn.Module):
        def forward(self, x, gate, values):
            scores = values.sum(2)
            return ff.spmm(ff.fa_aggregate(x, graph, gate), graph), ff.gated_aggregate(
                values, graph, scores, scores
            )

    def inputs(batch):
        return [torch.randn(size, requires_grad=True) for size in ((batch, 5, 4), (2, 4), (5, batch, 4))]

    shapes = {0: torch.export.Dim("batch")}, None, {1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Layers(), tuple(inputs(3)), dynamic_shapes=shapes).module()
    for batch in (0, 7):
        leaves, runs = inputs(batch), []
        for function in (program, Layers()):
            outs = function(*leaves)
            runs.append([*outs, *torch.autograd.grad(sum(out.sum() for out in outs), leaves)])
        assert all(map(torch.equal, *runs))

"""Ordinary code in which rows that wait could give another answer."""

import copy

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import HeteroData
from torch_geometric.utils import softmax

import fastfagcn as ff
from tests.rewriting.harness import (
    NODES,
    WIDTH,
    Written,
    accelerated,
    assert_same_outcome,
    compare,
    example,
    kernels_in,
    total,
)

HAZARDS = {}


def hazard(is_fused):
    return lambda body: HAZARDS.setdefault(body.__name__, (body, is_fused))[0]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


@hazard(True)
def the_source_is_edited_after_the_gather(m, x, j, i):
    h = x * 2
    rows = h[j]
    h[:, 1:].mul_(3)
    return total(rows, i) + h


@hazard(True)
def the_source_is_edited_after_the_sum(m, x, j, i):
    h = x * 2
    h += total(h[j] * m.score(h[i]), i)
    return h.relu_()


@hazard(True)
def the_sum_goes_into_its_source(m, x, j, i):
    h = x * 2
    rows = h[i]
    h.index_add_(0, i, h[j])
    return h + total(rows, j)


@hazard(True)
def the_index_is_edited(m, x, j, i):
    j, i = j.clone(), i.clone()
    rows = x.detach()[j]
    j.zero_()
    first = total(rows, i)
    i.copy_(i.flip(0))
    return first + total(x.detach()[j], i) + x


@hazard(True)
def the_weights_are_edited(m, x, j, i):
    weights = j[:, None].double()
    messages = x.detach()[j] * weights
    weights += 1
    return total(messages, i) + total(x[j] * weights, i)


@hazard(False)
def a_view_of_the_rows_is_edited(m, x, j, i):
    rows = x[j]
    view = rows.view(len(j), 3, -1)
    rows[::2] = 1
    view.mul_(2)
    return total(rows, i) + total(view, i).flatten(1)


@hazard(True)
def rows_are_used_before_and_after_an_edit(m, x, j, i):
    rows = x[j]
    before = rows + x[i]
    rows.mul_(torch.arange(rows.numel()).view_as(rows).cos())
    return total(before, i) + total(rows, i)


@hazard(False)
def an_autograd_function(m, x, j, i):
    return total(Cube.apply(x[j]), i)


@hazard(True)
def checkpointed(m, x, j, i):
    return checkpoint(lambda h: total(m.square(h[j]).tanh() * h[j], i), x, use_reentrant=False)


@hazard(False)
def a_hook_on_the_rows(m, x, j, i):
    rows = x[j]
    rows.register_hook(lambda grad: 5 * grad)
    return total(rows, i)


@hazard(False)
def a_gradient_of_the_rows(m, x, j, i):
    rows = x[j]
    (force,) = torch.autograd.grad(total(rows, i).square().sum(), rows, create_graph=True)
    return total(force, j)


@hazard(False)
def gathered_without_gradients(m, x, j, i):
    with torch.no_grad():
        rows = x[j]
    return total(rows, i) + x


@hazard(False)
def read_without_gradients_first(m, x, j, i):
    rows = x[j]
    with torch.no_grad():
        largest = rows.abs().max()
    return total(rows.exp(), i) / largest


@hazard(False)
def counted_from_the_end(m, x, j, i):
    return total(x[j - NODES], i)


@hazard(True)
def a_bad_row_that_no_edge_reads(m, x, j, i):
    bad = torch.cat([x, x.new_full((1, WIDTH), torch.nan)])
    gates = m.pair_score(torch.cat([bad[i], bad[j]], 1)).tanh()
    return (
        total(m.square(bad[j]), i, NODES + 1)
        + total(gates * bad[j], i, NODES + 1)
        + total(bad[i], i, NODES + 1)
    )


@hazard(True)
def an_infinite_scale_that_no_edge_reads(m, x, j, i):
    degrees = total(torch.ones_like(i, dtype=x.dtype), i)
    trained = degrees * m.vector[0].exp()
    return total(x[j] / degrees[i][:, None], i) + total(x[j] * trained[i].log()[:, None], i)


@hazard(False)
def a_norm_over_the_edges(m, x, j, i):
    return total(m.norm(x[j]), i) + total(x[j].softmax(0), i) + total(x[j] - x[j].mean(0), i)


@hazard(False)
def kept_on_the_module(m, x, j, i):
    m.kept = x[j]
    return total(m.kept, i)


@hazard(False)
def edges_that_broadcast_against_themselves(m, x, j, i):
    return total(m.score(x[j]) * x[:, 0][i], i)


@hazard(False)
def an_index_for_each_channel(m, x, j, i):
    index = (i[:, None] + torch.arange(WIDTH)) % NODES
    return torch.zeros_like(x).scatter_add(0, index, x[j])


@hazard(False)
def fewer_targets_than_rows(m, x, j, i):
    return torch.zeros_like(x).scatter_add(0, i[:600, None].expand(-1, WIDTH), x.detach()[j])


@hazard(True)
def a_softmax_over_the_other_end(m, x, j, i):
    return total(softmax(m.score(x)[i] * m.score(x)[j], j) * x[j], i)


@hazard(True)
def zeros_that_are_used_twice(m, x, j, i):
    zeros = torch.zeros_like(x)
    return zeros.index_add(0, i, x[j]) + zeros.index_add(0, j, x[i]) + zeros


@hazard(False)
def columns_picked_by_a_tuple_or_a_range(m, x, j, i):
    return total(x[:, :3][j][:, (2, 0, 1)], i), total(x[j][:, range(WIDTH - 1, -1, -1)], i)


@hazard(True)
def a_norm_over_two_dimensions(m, x, j, i):
    return total(x[j] * torch.linalg.norm(x[j].view(-1, 3, 4), dim=(1, 2))[:, None], i)


@hazard(True)
def a_copy_of_the_rows_is_edited(m, x, j, i):
    rows = x[j][:, :6]
    first, second = rows.contiguous(), rows.to(x.dtype, copy=True)
    first[:, 0] = second[:, 1] = 0
    return total(rows.cumsum(1) + first + second, i), total(x[j], i)


@hazard(True)
def a_view_that_needs_the_strides_as_written(m, x, j, i):
    heads_first = x.view(-1, 3, 4)[j].transpose(0, 1) * m.score(x)[i].view(1, -1, 1)
    return total(heads_first.erf().transpose(0, 1).view(len(j), -1), i) + total(x[j], i)


@hazard(True)
def a_divisor_of_less_precision(m, x, j, i):
    return total(x[j] / torch.tensor(3), i) + total(x[j] / torch.tensor(12.0).sqrt(), i)


@hazard(False)
def a_divisor_whose_square_underflows(m, x, j, i):
    powers = (m.score(x)[j] - 400).exp()
    return total(powers * x[j] / total(powers, i)[i], i)


@hazard(True)
def a_cosine_of_rows_shorter_than_eps(m, x, j, i):
    return total(x[j] * F.cosine_similarity(x[i] / 100, x[j] / 100, eps=0.05)[:, None], i)


@hazard(False)
def an_embedding_that_rescales_its_weight(m, x, j, i):
    table = x.detach().clone()
    rows = table[j]
    return total(F.embedding(i, table, max_norm=1), j) + total(rows * x[j], i)


@hazard(True)
def a_softmax_whose_totals_start_above_zero(m, x, j, i):
    scores = m.score(x)[j].cumsum(1)
    peaks = scores.new_zeros(NODES, 1).scatter_reduce(0, i[:, None], scores, "amax", include_self=False)
    powers, totals = (scores - peaks[i]).exp(), scores.new_zeros(NODES, 1)
    totals[:30] = 1
    return total(powers / totals.index_add(0, i, powers)[i] * x[j], i)


@hazard(False)
def differences_over_their_lengths(m, x, j, i):
    """A node's edge to itself has an exact 0 here, times a huge weight."""
    loops = torch.cat([i[:20], j[20:]])
    differences = x.detach()[i] - x.detach()[loops]
    return total(differences / differences.norm(dim=1, keepdim=True).clamp(min=1e-12), i) * x


@hazard(True)
def differences_with_ordinary_weights(m, x, j, i):
    return total((x[j] - x[i]) * j.double().cos()[:, None], i)


def an_error_that_the_model_catches(m, x, j, i):
    try:
        return total(x[j + 1], i)
    except IndexError:
        return x * 2


@pytest.mark.parametrize("name", HAZARDS)
def test_the_answer_is_that_as_written(name):
    body, is_fused = HAZARDS[name]
    found = compare(Written(body), *example())
    assert kernels_in(found) or not is_fused


@pytest.mark.filterwarnings("ignore:fastfagcn.accelerate fused nothing")
def test_an_error_that_the_model_catches():
    x, edge_index = example()
    torch.testing.assert_close(ff.accelerate(Written(an_error_that_the_model_catches))(x, edge_index), 2 * x)


@pytest.mark.filterwarnings("ignore:fastfagcn.accelerate fused nothing")
def test_rows_that_leave_the_model_are_those_that_were_summed():
    model, (x, edge_index) = ff.accelerate(Written(kept_on_the_module)), example()
    (gradient,) = torch.autograd.grad(model(x, edge_index).sum(), model.kept)
    assert type(model.kept) is torch.Tensor and (gradient == 1).all()


def test_the_caller_may_edit_the_input_and_the_result_before_the_backward_pass():
    model = Written(
        lambda m, x, j, i: total(softmax(m.score(x[j]) + m.score(x[i]), i, None, NODES) * x[j], i)
    )
    (x, edge_index), gradients = example(), []
    for version in (model, accelerated(model)[0]):
        h = x * 1
        h += version(h, edge_index).relu_()
        gradients.append(torch.autograd.grad(h.sin().sum(), (x, version.score.weight)))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "message",
    [
        lambda m, x, j, i, e: m.pair_map(torch.cat([x[j], e], 1)),
        lambda m, x, j, i, e: (m.score(x)[i] + m.score(x)[j] + e[:, :1]).sigmoid() * x[j],
        lambda m, x, j, i, e: softmax(e[:, :1], i, None, NODES) * x[j],
        lambda m, x, j, i, e: m.square(x.detach()[j] * e[:, :1].detach()),
    ],
    ids=["joined", "in a gate", "in a softmax", "a weight"],
)
def test_the_caller_may_edit_the_edges_features_before_the_backward_pass(message):
    class Layer(Written):
        def forward(self, x, j, i, e):
            return total(message(self, x, j, i, e), i)

    model, (x, (j, i)), gradients = Layer(None), example(), []
    for version in (model, accelerated(model)[0]):
        e = x[i].cos()
        e += version(x, j, i, e)[j]
        trained = x, *version.parameters()
        gradients.append(torch.autograd.grad(e.sin().sum(), trained, materialize_grads=True))
    torch.testing.assert_close(*gradients)


def test_dropout_keeps_the_strides():
    def body(m, x, j, i):
        return total(F.dropout(x.t(), 0.5).t().view(-1).view_as(x)[j], i)

    assert ff.accelerate(Written(body))(*example(width=100)).shape == (NODES, 100)


def test_a_rule_that_fails_does_not_restart_the_call():
    model = Written(lambda m, x, j, i: total(m.norm(x)[j], i) + x[j].split([len(j)])[0].mean(0))
    assert_same_outcome(accelerated(model)[0], model, *example())


@pytest.mark.filterwarnings("ignore:fastfagcn.accelerate fused nothing")
def test_a_call_runs_once_if_the_tracer_is_switched_off():
    calls = []
    model = ff.accelerate(Written(lambda m, x, j, i: calls.append(1) or total(x[j], i)))
    with torch._dynamo.config.patch(disable=True):
        model(*example())
    assert calls == [1]


def test_the_arguments_are_only_read():
    class Config:
        def to_dict(self):
            return {}

    class Model(torch.nn.Module):
        def forward(self, batch):
            j, i = batch["graph"]["a", "a"].edge_index
            return total(batch["graph"]["a"].x[j], i)

    graph = HeteroData()
    graph["a"].x, graph["a", "to", "a"].edge_index = example()
    batch = {"graph": graph, "config": Config()}
    batch["itself"] = batch
    torch.testing.assert_close(ff.accelerate(Model())(batch), Model()(batch))
    assert graph.node_types == ["a"]


@pytest.mark.filterwarnings("ignore:fastfagcn.accelerate fused nothing")
@pytest.mark.parametrize("body", [an_autograd_function, the_source_is_edited_after_the_sum, checkpointed])
def test_second_derivatives(body):
    model, (x, edge_index), found = Written(body), example(), []
    for version in (model, accelerated(model)[0]):
        (first,) = torch.autograd.grad(version(x, edge_index).square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), x))
    torch.testing.assert_close(*found)


def test_an_error_is_the_models_own_and_costs_no_later_call():
    def body(m, x, j, i):
        with torch.no_grad():
            scale = x.index_select(0, j).sum()
        return scale * total(x.index_select(0, j), i)

    (fast, found), (x, edge_index) = accelerated(Written(body)), example()
    for wrong in (edge_index + NODES, edge_index - NODES):
        with pytest.raises(IndexError, match="out of range"):
            fast(x, wrong)
        assert torch.is_grad_enabled()
    fast(x, edge_index)
    assert kernels_in(found) == {"spmm"}


def dropped(m, x, j, i):
    return total(F.dropout(x, 0.5)[j], i)


def with_a_break(m, x, j, i):
    torch._dynamo.graph_break()
    return F.dropout(x, 0.5)


@pytest.mark.filterwarnings("ignore:fastfagcn.accelerate fused nothing")
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("body", [dropped, with_a_break])
@pytest.mark.parametrize("is_inside", [False, True])
def test_checkpointing_recomputes_the_same_mask(body, is_reentrant, is_inside):
    def checkpointing(m, x, j, i):
        return checkpoint(lambda h: body(m, h, j, i) * m.vector, x, use_reentrant=is_reentrant)

    model = ff.accelerate(Written(checkpointing if is_inside else lambda m, *rest: body(m, *rest) * m.vector))
    x, edge_index = example(width=100)
    model.vector = torch.nn.Parameter(torch.ones(100, dtype=x.dtype))
    for _ in range(3):
        model.zero_grad()
        out = (
            model(x, edge_index)
            if is_inside
            else checkpoint(model, x, edge_index, use_reentrant=is_reentrant)
        )
        out.sum().backward()
        torch.testing.assert_close(model.vector.grad, out.sum(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("body", [the_source_is_edited_after_the_sum, a_softmax_over_the_other_end])
def test_sixteen_bits_are_as_close_as_they_are_as_written(body, dtype):
    model, (x, edge_index) = Written(body), example()
    exact, narrow = model(x, edge_index), copy.deepcopy(model).to(dtype)
    errors = [
        (version(x.to(dtype), edge_index) - exact).norm() for version in (accelerated(narrow)[0], narrow)
    ]
    assert errors[0] < 2 * errors[1]

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastfagcn as ff
from fastfagcn.checks import FEATURE_DTYPES, accumulator_dtype
from fastfagcn.ops.fa_stack import fa_stack
from tests.graphs import AWKWARD, edge_lists, random_edges, with_hubs
from tests.tolerance import assert_matches

INTERPRETED = [(32, torch.float32), (263, torch.float16)]


def make_inputs(nodes, width, layers, dtype=torch.float64):
    wide = accumulator_dtype(dtype)
    gates = [torch.randn(2, width, dtype=wide) / width**0.5 for _ in range(layers)]
    return [torch.randn(nodes, width).to(dtype), *gates, *(torch.randn(1, dtype=wide) for _ in gates)]


def stack(graph, x, *parameters, dropout=0.3, **options):
    torch.manual_seed(5)
    layers = len(parameters) // 2
    return fa_stack(x, graph, parameters[:layers], parameters[layers:], 0.3, dropout, **options)


def results(graph, inputs, grad, backend):
    leaves = [tensor.detach().to(graph.device).requires_grad_() for tensor in inputs]
    out = stack(graph, *leaves, backend=backend)
    return out, *torch.autograd.grad(out, leaves, grad.to(out))


def check(graph, width, layers, dtype=torch.float32, backend=None):
    inputs = make_inputs(graph.num_nodes, width, layers, dtype)
    grad = torch.randn_like(inputs[0])
    actual = results(graph, inputs, grad, backend)
    expected = results(graph, [tensor.double() for tensor in inputs], grad, "reference")
    assert type(actual[0].grad_fn).__name__ == "FaStackBackward"
    for place, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        # The parameters' gradients are sums of terms of either sign, and every layer adds its own rounding.
        floor = layers * max(expected[0].norm().item() if place > 1 else 0, 1)
        if dtype is torch.bfloat16:  # Each layer rounds its result to 8 bits, which is much of the limit.
            floor = max(floor, layers * wanted.norm().item())
        assert_matches(found, wanted, dtype, f"result {place}", floor)


@pytest.mark.parametrize("dtype", FEATURE_DTYPES, ids=str)
@pytest.mark.parametrize("width", [3, 32, 263])
def test_widths_and_dtypes(target, width, dtype):
    if target.backend == "triton" and target.is_slow and (width, dtype) not in INTERPRETED:
        pytest.skip("too slow without a GPU")
    graph = ff.Graph(*(random_edges(5, 12) if target.is_slow else with_hubs(20, 300)))
    check(graph.to(target.device), width, 3, dtype, target.backend)


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_graphs(name):
    check(ff.Graph(*AWKWARD[name]), 8, 2)


@settings(max_examples=25)
@given(edge_lists(), st.integers(1, 70), st.integers(1, 4))
def test_any_graph_width_and_depth(edges, width, layers):
    check(ff.Graph(*edges), width, layers, torch.float64)


@pytest.mark.parametrize("recompute", [False, True])
def test_second_batched_and_repeated_gradients(recompute):
    run = partial(stack, ff.Graph(*random_edges(4, 9)), recompute=recompute)
    inputs = [tensor.requires_grad_() for tensor in make_inputs(4, 2, 2)]
    assert torch.autograd.gradcheck(run, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, inputs)
    x, gate, _, bias, _ = inputs
    assert torch.autograd.gradgradcheck(lambda gate: run(x, gate, gate, bias, bias), [gate])


@pytest.mark.parametrize("trained", range(5))
def test_any_one_input_can_be_trained(trained):
    graph, inputs = ff.Graph(*random_edges(4, 9)), make_inputs(4, 2, 2)
    inputs[trained].requires_grad_()
    assert torch.autograd.gradcheck(lambda *leaves: stack(graph, *leaves), inputs)


def test_an_edited_input_is_noticed_and_a_second_pass_needs_a_retained_graph():
    graph = ff.Graph(*random_edges(4, 9))
    x, *parameters = (tensor.requires_grad_() for tensor in make_inputs(4, 2, 2))
    out = stack(graph, x, *parameters).sum()
    assert torch.equal(*(torch.autograd.grad(out, x, retain_graph=keep)[0] for keep in (True, False)))
    with pytest.raises(RuntimeError, match="a second time"):
        out.backward()
    out = stack(graph, x, *parameters).sum()
    parameters[1].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward()


def test_the_model_gives_the_same_joined_or_a_layer_at_a_time():
    class Stepwise(ff.FAGCN):
        calls = 0

        def propagate(self, *arguments):
            self.calls += 1
            return super().propagate(*arguments)

    x, (edge_index, _), found = torch.randn(37, 5), random_edges(37, 200), []
    for model_type in (ff.FAGCN, Stepwise):
        torch.manual_seed(1)
        model = model_type(5, 16, 3, num_layers=3)
        out = model(x, edge_index)
        found.append([out, *torch.autograd.grad(out.square().sum(), list(model.parameters()))])
    assert model.calls == 3 and torch.equal(found[0][0], found[1][0])
    torch.testing.assert_close(*found)

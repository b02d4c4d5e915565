import copy

import pytest
import torch

import fastfagcn as ff
from fastfagcn.training.optimizer import Optimizer
from tests.tolerance import assert_matches


def descend(model, optimizer, x, factor=1.0):
    optimizer.backward(model(x).square().mean() * factor)
    optimizer.step()


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_it_is_adam_before_and_after_a_checkpoint(device, precision):
    model = torch.nn.Linear(301, 33).to(device)
    model.unused = torch.nn.Parameter(torch.ones(3, device=device))
    exact = copy.deepcopy(model).double()
    adam = torch.optim.Adam(exact.parameters(), 0.001, weight_decay=0.1)
    settings, state = ff.Settings(lr=0.001, weight_decay=0.1, precision=precision), None
    for _ in range(2):
        optimizer = Optimizer(model, settings, torch.device(device))
        optimizer.load_state(state or optimizer.state())
        for _ in range(3):
            # Adam divides by the gradient's size, so one that the weight decay cancels is all rounding.
            gradient = torch.randn(33, 301).sign().mul(0.02 + torch.rand(33, 301) / 50).to(device)
            optimizer.backward((model.weight * gradient).sum() + model.bias.sum())
            optimizer.step()
            adam.zero_grad()
            ((exact.weight * gradient).sum() + exact.bias.sum()).backward()
            adam.step()
        state = optimizer.state()
    for name, parameter in model.named_parameters():
        assert_matches(parameter, exact.get_parameter(name), name=name)


def test_an_overflow_skips_the_step_and_halves_the_loss_scale(device):
    model, x = torch.nn.Linear(4, 4).to(device), torch.randn(5, 4, device=device)
    optimizer = Optimizer(model, ff.Settings(precision="float16"), torch.device(device))
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state()))
    descend(model, optimizer, x, factor=1e36)
    torch.testing.assert_close(model.state_dict(), weights)
    torch.testing.assert_close(optimizer.state(), {**state, "scale": state["scale"] / 2})
    descend(model, optimizer, x)
    assert (
        not torch.equal(model.weight, weights["weight"]) and optimizer.state()["scale"] > state["scale"] / 2
    )


def test_a_float16_state_of_format_1_is_loaded_and_saved_alike(device):
    model = torch.nn.Linear(4, 3, bias=False).to(device)
    optimizer = Optimizer(model, ff.Settings(precision="float16"), torch.device(device))
    state = {
        "scale": torch.tensor(4107.3),
        "weight.mean": torch.randn(3, 4),
        "weight.square": torch.rand(3, 4),
        "weight.step": torch.tensor(7.0),
    }
    optimizer.load_state(state)
    torch.testing.assert_close(optimizer.state(), state, rtol=0, atol=0, check_device=False)
    descend(model, optimizer, torch.randn(5, 4, device=device))
    assert optimizer.state()["weight.step"] == 8
    assert optimizer.state()["scale"].item() == pytest.approx(4107.3 * 2 ** (1 / 2000))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_step_does_not_wait_for_the_gpu(precision):
    model, x = torch.nn.Linear(4, 4).cuda(), torch.randn(5, 4, device="cuda")
    optimizer = Optimizer(model, ff.Settings(precision=precision), x.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        descend(model, optimizer, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state()["weight.step"] == 1

import copy

import pytest
import torch

import fastfagcn as ff
from fastfagcn.training import optimizer as module
from fastfagcn.training.optimizer import Optimizer
from tests.tolerance import assert_matches


def descend(model, optimizer, x, factor=1.0):
    optimizer.backward(model(x).square().mean() * factor)
    optimizer.step()


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("pieces", [(1, 24), (24, 1)])
def test_it_is_adam_however_it_is_cut_before_and_after_a_checkpoint(device, monkeypatch, precision, pieces):
    model = torch.nn.Linear(301, 33).to(device)
    model.unused = torch.nn.Parameter(torch.ones(3, device=device))
    exact = copy.deepcopy(model).double()
    adam = torch.optim.Adam(exact.parameters(), 0.001, weight_decay=0.1)
    settings, state = ff.Settings(lr=0.001, weight_decay=0.1, precision=precision), None
    for count in pieces:
        monkeypatch.setitem(module.PIECES, device, count)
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

import pytest
import torch

from fastfagcn.checks import FEATURE_DTYPES
from fastfagcn.kernels.backends import INSTRUCTION_SETS
from fastfagcn.ops.feature_dropout import dropout, relu_dropout
from fastfagcn.reference.dropout import dropout_factors
from tests.tolerance import assert_matches


@pytest.mark.parametrize("dtype", FEATURE_DTYPES, ids=str)
@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
def test_follows_the_reference_mask(monkeypatch, instructions, dtype):
    monkeypatch.setattr("fastfagcn.ops.feature_dropout.INSTRUCTION_SET", instructions)
    seed = torch.tensor([2**50 + 12345])
    monkeypatch.setattr("fastfagcn.ops.feature_dropout.dropout_seed", lambda *_: seed)
    for shape in ((0, 3), (1, 1), (7, 5), (1001, 67)):
        x = torch.randn(shape).to(dtype).t()
        expected = x * dropout_factors(x.numel(), seed, 0.3, torch.float64).view(x.shape)
        assert_matches(dropout(x, 0.3), expected)
        base = torch.randn(x.shape).to(dtype)
        assert_matches(relu_dropout(x, 0.3), expected.relu())
        assert_matches(relu_dropout(x, 0.3, base), base + expected.relu())


def test_gradients_use_the_same_mask():
    def dropped(x):
        torch.manual_seed(2)
        return dropout(x, 0.5)

    x = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(dropped, x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(dropped, x)
    assert dropout(x, 0.0) is x and not dropout(x, 1.0).any()


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_relu_and_addition_have_torchs_gradients(dropout):
    def fused(x, base):
        torch.manual_seed(2)
        return relu_dropout(x.clone(), dropout, base)

    operands = [torch.randn(5, 3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(fused, operands, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(fused, operands)
    assert relu_dropout(torch.full((9,), torch.nan), dropout).isnan().all()
    assert relu_dropout(torch.ones(2, 3), dropout, torch.ones(3, dtype=torch.float64)).dtype is torch.float64

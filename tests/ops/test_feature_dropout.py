import pytest
import torch

import fastfagcn as ff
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
        assert torch.equal(dropout(x, 0.3).signbit(), x.signbit())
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


def test_the_public_function_takes_torchs_arguments(device):
    x = torch.ones(100, 100, device=device)
    assert ff.dropout(x, training=False) is x
    torch.manual_seed(0)
    out = ff.dropout(x)
    torch.manual_seed(0)
    assert torch.equal(ff.dropout(x, p=0.5), out) and not torch.equal(ff.dropout(x), out)
    assert out.unique().tolist() == [0, 2] and 0.95 < out.mean() < 1.05 and (x == 1).all()
    assert ff.dropout(x[0, 0]).shape == () and ff.dropout(x[:0]).shape == (0, 100)
    with pytest.raises(ValueError, match="p must be between 0 and 1"):
        ff.dropout(x, 1.5, training=False)


def test_sparse_features_pass_through_it():
    words, linear = ff.SparseFeatures(torch.eye(4).to_sparse()), torch.nn.Linear(4, 3)
    assert torch.equal(linear(ff.dropout(words, 1.0)), linear.bias.expand(4, 3))

import pytest
import torch

from fastfagcn.kernels import pairwise_tiles
from fastfagcn.ops.unlinked_product import unlinked_product
from tests.tolerance import assert_matches


@pytest.fixture(autouse=True)
def _short_blocks(monkeypatch):
    monkeypatch.setattr(pairwise_tiles, "LONGEST_SUM", 4)


def matrices(*shapes, **options):
    return [torch.randn(shape, requires_grad=True, **options) for shape in shapes]


@pytest.mark.parametrize(("rows", "columns"), [(3, 8), (9, 4), (8, 11)])
def test_values_and_derivatives(device, rows, columns):
    q, k, v = inputs = matrices((rows, 2), (columns, 2), (columns, 3), dtype=torch.float64, device=device)

    def product(q, k, v):
        return unlinked_product(q, k, v, scale=0.5, shift=0.25)

    assert_matches(product(q, k, v), 0.5 * (q @ k.T + 0.25) @ v)
    assert torch.autograd.gradcheck(product, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(product, inputs)


@pytest.mark.parametrize(("name", "other"), [("sum_over_rows", (9, 3)), ("times_small", (2, 3))])
def test_registered_ops(device, name, other):
    op = getattr(torch.ops.fastfagcn, f"pairwise_{name}")
    assert set(torch.library.opcheck(op, matrices((9, 2), other, device=device)).values()) == {"SUCCESS"}


def test_compiles_as_one_graph_with_one_tensor_in_all_parts(device):
    def product(x):
        return unlinked_product(x, x, x)

    compiled = torch.compile(product, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (9, 14):
        (x,) = matrices((rows, 3), dtype=torch.float64, device=device)
        assert_matches(*(torch.autograd.grad(out.square().sum(), x)[0] for out in (compiled(x), x @ x.T @ x)))


def test_autocast_lowers_neither_pass(device):
    (x,) = matrices((9, 3), device=device)
    wide = x.detach().double().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        (found,) = torch.autograd.grad(unlinked_product(x, x, x).square().sum(), x)
    assert_matches(found, *torch.autograd.grad((wide @ wide.T @ wide).square().sum(), wide))


def test_a_long_gradient_stays_accurate_under_torch_func(device, monkeypatch):
    monkeypatch.undo()

    def loss(k, q, v, weights):
        return (unlinked_product(q, k, v) * weights).sum()

    inputs = [torch.rand(rows, 4, device=device) for rows in (3, 500_001, 3, 500_001)]
    assert_matches(torch.func.grad(loss)(*inputs), torch.func.grad(loss)(*(x.double() for x in inputs)))

"""The Triton kernels of pairwise_matmul: on a GPU if there is one, and otherwise in Triton's interpreter."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastfagcn.kernels.pairwise_tiling import Card, Work, card_of, choose_tiling, fuses
from fastfagcn.ops.pairwise_matmul import pairwise_matmul
from fastfagcn.reference import pairwise_matmul as reference
from tests.kernels.triton_compiling import reports_of
from tests.pairwise_cases import assert_pairwise_agrees, clear_of_the_kink
from tests.tolerance import assert_matches

pairwise_launch = pytest.importorskip("fastfagcn.kernels.pairwise_launch")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BFLOAT16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)
either_symmetry = pytest.mark.parametrize("columns", [None, 45], ids=["q is k", "rectangular"])


@pytest.fixture(params=["hopper", "portable"])
def card(request, monkeypatch):
    """Both ways to load and to cut tiles. A Hopper card can run both, and so can the interpreter."""
    if request.param == "hopper" and DEVICE == "cuda" and not card_of(torch.device(DEVICE)).is_hopper:
        pytest.skip("needs a Hopper GPU")
    chosen = Card(True, 227 * 1024, 1) if request.param == "hopper" else Card(False, 99 * 1024, 1)
    monkeypatch.setattr(pairwise_launch, "card_of", lambda device: chosen)


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@either_symmetry
@pytest.mark.parametrize("link", ["relu", "sigmoid"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BFLOAT16], ids=str)
def test_matches_dense(card, dtype, link, columns):
    assert_pairwise_agrees(*clear_of_the_kink(70, columns, 20, 9, dtype, DEVICE), link, "triton")


@either_symmetry
@pytest.mark.parametrize("widths", [(1, 1), (128, 100), (130, 3), (5, 260)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT16], ids=str)
def test_any_width(card, dtype, widths, columns):
    assert_pairwise_agrees(*clear_of_the_kink(35, columns, *widths, dtype, DEVICE), backend="triton")


@pytest.mark.parametrize("shape", [(1, 600), (270, None), (300, 1)], ids=str)
def test_few_rows_share_out_the_columns(shape):
    assert_pairwise_agrees(*clear_of_the_kink(*shape, 20, 9, device=DEVICE), backend="triton")


@either_symmetry
@pytest.mark.parametrize("frozen", ["points", "values"])
@pytest.mark.parametrize("widths", [(20, 9), (128, 100)], ids=str)
def test_some_gradients_only(card, widths, frozen, columns):
    q, k, v, shift = clear_of_the_kink(20, columns, *widths, device=DEVICE)
    for x in [v] if frozen == "values" else [q, k]:
        x.requires_grad_(False)
    assert_pairwise_agrees(q, k, v, shift, backend="triton")


@pytest.mark.parametrize("scales", [(1e8, 1e-12, 1e9), (1e-9, 1e-9, 1e-9), (1e9, 1e9, 1e-20)], ids=str)
def test_float32_keeps_its_range(scales):
    *inputs, shift = clear_of_the_kink(20, 40, 20, 9, device=DEVICE)
    scaled = [(scale * x).detach().requires_grad_() for scale, x in zip(scales, inputs, strict=True)]
    assert_pairwise_agrees(*scaled, shift * scales[0] * scales[1], backend="triton")


@pytest.mark.parametrize("shift", [-40.0, 25.0])
def test_the_tails_of_the_sigmoid(shift):
    q, k, v, _ = clear_of_the_kink(20, 40, 20, 9, device=DEVICE)
    out = pairwise_matmul(q, k, v, "sigmoid", shift, backend="triton")
    assert_matches(out, reference.pairwise_matmul(q.double(), k.double(), v.double(), "sigmoid", shift))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("outlier", [1e5, torch.inf, torch.nan])
def test_an_outlier_leaves_the_other_rows_accurate(outlier):
    q, k, v, shift = clear_of_the_kink(20, 40, 20, 9, device=DEVICE)
    q.detach()[0] = outlier
    out = pairwise_matmul(q, k, v, shift=shift, backend="triton")
    assert out[0].isfinite().all() == (outlier == 1e5)
    assert_matches(out[1:], reference.pairwise_matmul(q[1:].double(), k.double(), v.double(), shift=shift))


def test_views_that_start_off_alignment():
    q, k, v, shift = clear_of_the_kink(20, 40, 32, 16, torch.float16, DEVICE)
    moved = [
        torch.cat([x.new_zeros(1), x.detach().flatten()])[1:].view_as(x).requires_grad_() for x in (q, k, v)
    ]
    assert_pairwise_agrees(*moved, shift, backend="triton")


def test_follows_the_matmul_precision(tf32):
    q, k, v, shift = clear_of_the_kink(40, None, 20, 9, device=DEVICE)
    assert_pairwise_agrees(q, k, v, shift, backend="triton", dtype=torch.float16)
    with pytest.raises(AssertionError):
        assert_pairwise_agrees(q, k, v, shift, backend="triton")


@pytest.mark.gpu
def test_runs_as_the_first_call_of_a_thread():
    q, k, v, _ = clear_of_the_kink(70, None, 32, 16, torch.bfloat16, "cuda")
    pairwise_matmul(q, k, v)  # Its freed result spares the thread an allocation, which would set a context.
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(pairwise_matmul, q, k, v).result(), pairwise_matmul(q, k, v))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_long_sums_of_one_sign_stay_accurate_and_repeat(dtype, width):
    q, _, v, shift = clear_of_the_kink(131_071, None, width, width, dtype, "cuda")
    v.detach().abs_()
    grad = torch.rand_like(v)

    def run():
        out = pairwise_matmul(q, q, v, shift=shift)
        return out, *torch.autograd.grad(out, (q, v), grad)

    found = run()
    assert all(map(torch.equal, found, run()))
    rows = torch.arange(len(q) - 1, 0, -509, device="cuda")
    points, values, grads = (x.detach().double() for x in (q, v, grad))
    weights = (points[rows] @ points.T + shift).relu()
    slopes = (weights > 0) * (grads[rows] @ values.T + values[rows] @ grads.T)
    for actual, exact in zip(found, (weights @ values, slopes @ points, weights @ grads), strict=True):
        assert_matches(actual[rows], exact)


@pytest.mark.parametrize("card", [Card(True, 227 * 1024, 132), Card(False, 99 * 1024, 80)], ids=str)
def test_every_kind_of_work_has_a_tiling(card):
    widths = [16, 32, 64, 128, 256, 1024]
    formats = [(1, False), (1, True), (2, True)]
    passes = [
        (True, False, False),
        *((product, True, both) for product in (False, True) for both in (False, True)),
    ]
    for keys, values, form, outputs in itertools.product(widths, widths, formats, passes):
        work = Work(keys, values, *form, *outputs)
        if not (work.product and work.slope) or fuses(work, card):
            assert choose_tiling(work, card).rows >= 64


@pytest.mark.slow
def test_compiles_within_the_resources_of_each_card():
    kernels = reports_of("tests.kernels.pairwise_resources")
    assert len(kernels) >= 12
    for kernel in kernels:
        assert kernel["shared"] <= kernel["shared_limit"], kernel
        assert kernel["spilled_bytes"] <= 256, kernel
        assert kernel["uses_tensor_cores"] and kernel["fuses_multiply_add"], kernel

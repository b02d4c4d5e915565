import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfagcn.kernels import pairwise_tiles
from fastfagcn.ops.pairwise_matmul import pairwise_matmul
from fastfagcn.reference import pairwise_matmul as reference
from tests.pairwise_cases import LargestTensor, assert_pairwise_agrees, clear_of_the_kink
from tests.tolerance import assert_matches

LINKS = [None, "relu", "sigmoid"]
either_symmetry = pytest.mark.parametrize("columns", [None, 23], ids=["q is k", "rectangular"])


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(pairwise_tiles, "_CPU_TILE_SIDE", 16)
    monkeypatch.setattr(pairwise_tiles, "_DEVICE_TILE_SIDE", 16)


@either_symmetry
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_matches_dense(device, dtype, link, columns):
    assert_pairwise_agrees(*clear_of_the_kink(37, columns, 9, 5, dtype, device), link)


@either_symmetry
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_wide_rows(device, dtype, columns):
    assert_pairwise_agrees(*clear_of_the_kink(37, columns, 301, 260, dtype, device))


@settings(max_examples=60)
@given(
    rows=st.integers(1, 70),
    columns=st.none() | st.integers(1, 300),
    widths=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    link=st.sampled_from(LINKS),
)
def test_any_shape(rows, columns, widths, link):
    torch.manual_seed(0)
    assert_pairwise_agrees(*clear_of_the_kink(rows, columns, *widths), link, floor=1.0)


@pytest.mark.parametrize("columns", [None, 900])
@pytest.mark.parametrize("onednn", [False, True])
def test_tiles_of_the_real_size(monkeypatch, onednn, columns):
    monkeypatch.undo()
    monkeypatch.setattr(pairwise_tiles, "_HAS_ONEDNN", onednn and torch.backends.mkldnn.is_available())
    assert_pairwise_agrees(*clear_of_the_kink(1100, columns, 9, 12))


@pytest.mark.parametrize("frozen", ["q", "k", "v", "qk", "qv", "kv"])
def test_some_gradients_only(device, frozen):
    q, k, v, shift = clear_of_the_kink(20, 33, 4, 3, device=device)
    for name in frozen:
        {"q": q, "k": k, "v": v}[name].requires_grad_(False)
    assert_pairwise_agrees(q, k, v, shift)
    if k.requires_grad or v.requires_grad:
        assert_pairwise_agrees(k, k, v, shift)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("shape", [(0, 4, 3, 2), (4, 0, 3, 2), (0, None, 3, 2), (4, 5, 3, 0)])
def test_empty_sizes(device, shape, link):
    assert_pairwise_agrees(*clear_of_the_kink(*shape, device=device), link)


def test_points_of_no_width_score_the_shift(device):
    q, v = torch.ones(4, 0, device=device, requires_grad=True), torch.randn(4, 3, device=device)
    assert_pairwise_agrees(q, q, v.requires_grad_(), 0.5)


def test_strided_inputs_are_read_and_left_alone(device):
    q, k, v, shift = clear_of_the_kink(40, 40, 12, 12, device=device)
    views = [
        x.detach().requires_grad_() for x in (q[::2, ::2], k.T.contiguous().T[5:25, :6], v[:1].expand(20, 12))
    ]
    before = [x.clone() for x in views]
    assert_pairwise_agrees(*views, shift)
    assert all(map(torch.equal, views, before))


@pytest.mark.parametrize("create_graph", [False, True])
def test_one_tensor_in_all_three_parts(device, create_graph):
    x, _, _, shift = clear_of_the_kink(20, None, 4, 4, device=device)
    wide = x.detach().double().requires_grad_()
    (found,) = torch.autograd.grad(pairwise_matmul(x, x, x, shift=shift).sum(), x, create_graph=create_graph)
    assert_matches(
        found, *torch.autograd.grad(reference.pairwise_matmul(wide, wide, wide, shift=shift).sum(), wide)
    )


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("columns", [None, 4])
def test_gradcheck(link, columns):
    q, k, v, shift = clear_of_the_kink(18, columns, 2, 2, torch.float64)

    def function(q, v, k=None):
        return pairwise_matmul(q, q if k is None else k, v, link, shift)

    inputs = (q, v) if k is q else (q, v, k)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_vmap():
    q, v = torch.randn(3, 6, 2), torch.randn(6, 4)
    found = torch.vmap(lambda points: pairwise_matmul(points, points, v))(q)
    assert_matches(found, (q.double() @ q.double().mT).relu() @ v.double())


@either_symmetry
def test_registered_op(device, columns):
    q, k, v, shift = clear_of_the_kink(20, columns, 4, 3, device=device)
    arguments = (q, None if k is q else k, v, "relu", shift, False)
    assert set(torch.library.opcheck(torch.ops.fastfagcn.pairwise_matmul, arguments).values()) == {"SUCCESS"}


def test_compiles_as_one_graph_for_any_length(device):
    def function(q, v, shift):
        return pairwise_matmul(q, q, v, "sigmoid", shift)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (20, 31):
        q, _, v, shift = clear_of_the_kink(rows, None, 4, 3, device=device)
        outs = [f(q, v, shift) for f in (compiled, function)]
        grads = [torch.autograd.grad(out.square().sum(), (q, v)) for out in outs]
        assert torch.equal(*outs) and all(map(torch.equal, *grads))


@pytest.mark.parametrize("link", LINKS)
def test_autocast(device, link):
    q, _, v, shift = clear_of_the_kink(30, None, 8, 4, torch.bfloat16, device)
    q = q.detach().float().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        assert pairwise_matmul(q, q, v, link).dtype == torch.bfloat16
        assert_pairwise_agrees(q, q, v, shift, link, dtype=torch.bfloat16)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("shape", [(3, 500_001), (500_001, 3)], ids=str)
def test_long_sums_of_one_sign_stay_accurate(device, shape, width, link, monkeypatch):
    monkeypatch.undo()
    inputs = [torch.rand(rows, width, device=device, requires_grad=True) for rows in (*shape, shape[1])]
    copies = [x.detach().double().requires_grad_() for x in inputs]
    out, expected = pairwise_matmul(*inputs, link, 0.1), reference.pairwise_matmul(*copies, link, 0.1)
    grad = torch.rand_like(out)
    found = out, *torch.autograd.grad(out, inputs, grad)
    for actual, exact in zip(
        found, (expected, *torch.autograd.grad(expected, copies, grad.double())), strict=True
    ):
        assert_matches(actual, exact)


def test_unlinked_sums_do_not_overflow_float16():
    q, k = torch.full((2, 1), 2**-10, dtype=torch.float16), torch.ones(2**17, 1, dtype=torch.float16)
    assert pairwise_matmul(q, k, k, None).tolist() == [[128.0], [128.0]]


def test_a_nan_spoils_its_own_row_only(device):
    q, k, v, shift = clear_of_the_kink(20, 9, 4, 3, device=device)
    expected = reference.pairwise_matmul(q.double(), k.double(), v.double(), shift=shift)
    q.detach()[0, 1] = torch.nan
    out = pairwise_matmul(q, k, v, shift=shift)
    assert out[0].isnan().all()
    assert_matches(out[1:], expected[1:])


def test_meta_tensors_give_the_shape():
    q, v = torch.empty(5, 3, device="meta"), torch.empty(5, 2, device="meta")
    assert [pairwise_matmul(q, q, v, link).shape for link in LINKS] == [(5, 2)] * 3


def test_tiles_hold_no_square_matrix():
    q, _, v, shift = clear_of_the_kink(100, None, 4, 4)
    with torch.no_grad(), LargestTensor() as largest:
        out = pairwise_tiles.forward(q, None, v, "relu", shift)
        pairwise_tiles.backward(out, q, None, v, "relu", shift, [True, False, True])
    assert largest.elements <= 100 * 8


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": [[1.0]]}, TypeError, "q must be a tensor"),
        ({"q": torch.ones(3)}, ValueError, "q must have shape"),
        ({"q": torch.ones(3, 2, dtype=torch.int64)}, TypeError, "q must be float32"),
        ({"k": torch.ones(4, 3)}, ValueError, r"k must have shape \(n, 2\)"),
        ({"k": torch.ones(4, 2).double()}, TypeError, "k must have dtype"),
        ({"v": torch.ones(3, 5)}, ValueError, r"v must have shape \(4, F\)"),
        ({"v": torch.ones(4, 5, device="meta")}, ValueError, "v is on meta"),
        ({"link": "tanh"}, ValueError, "link must be one of"),
        ({"shift": float("nan")}, ValueError, "shift must be finite"),
        ({"shift": torch.ones(())}, TypeError, "shift must be a number"),
        ({"backend": "fast"}, ValueError, "backend must be"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        pairwise_matmul(**{"q": torch.ones(3, 2), "k": torch.ones(4, 2), "v": torch.ones(4, 5), **changes})

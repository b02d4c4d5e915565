"""gram_bce_loss and pairwise_logsumexp on torch's tiles, on Triton's and by the reference."""

import io
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import fastfagcn as ff
from fastfagcn.kernels import pairwise_tiles
from fastfagcn.kernels.pairwise_tiling import Card
from tests.pairwise_cases import LargestTensor, assert_agrees
from tests.tolerance import assert_matches

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
needs_triton = pytest.mark.skipif("triton" not in ff.available_backends(), reason="Triton is not installed")
either_symmetry = pytest.mark.parametrize("columns", [None, 23], ids=["q is k", "rectangular"])


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(pairwise_tiles, "_CPU_TILE_SIDE", 16)
    monkeypatch.setattr(pairwise_tiles, "_DEVICE_TILE_SIDE", 16)


@pytest.fixture(
    params=[
        pytest.param((None, "cpu"), id="cpu"),
        pytest.param((None, "cuda"), id="cuda", marks=pytest.mark.gpu),
        pytest.param(("triton", "cuda"), id="triton", marks=[pytest.mark.gpu, needs_triton]),
        *(
            []
            if torch.cuda.is_available()
            else [pytest.param(("triton", "cpu"), id="interpreted", marks=needs_triton)]
        ),
    ]
)
def where(request, monkeypatch):
    """A backend and a device."""
    if request.param == ("triton", "cpu"):
        dtype = request.node.callspec.params.get("dtype")
        if dtype in (torch.float64, torch.bfloat16):
            pytest.skip("torch's tiles run in the interpreter's place")
        interpret_like_a_gpu(monkeypatch)
    return request.param


def interpret_like_a_gpu(monkeypatch):
    """A tensor core rounds a dot product alike anywhere in a tile, and NumPy's float32 matmul does not.

    The edges are left to the CPU's kernel, since the interpreter takes a second for every hundred of them.
    """
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a.astype(float) @ b.astype(float)).astype(dtype))
    monkeypatch.setattr("fastfagcn.ops.gram_bce_loss.edge_dot", lambda *given, backend: ff.edge_dot(*given))


def points(count, width, dtype=torch.float32, device="cpu"):
    return (torch.randn(count, width, device=device) * max(width, 1) ** -0.25).to(dtype).requires_grad_()


def as_given(edge_index, num_nodes):
    return ff.Graph(edge_index, num_nodes, self_loops=False, normalize=False)


def random_graph(num_nodes=37, num_edges=200, device="cpu"):
    """Directed, with loops, repeated edges and edges that have a reverse."""
    return as_given(torch.randint(num_nodes, (2, num_edges), device=device), num_nodes)


def dense_bce(u, graph, pos_weight=1.0):
    labels = u.new_zeros(len(u), len(u))
    labels[graph.edge_index[1], graph.edge_index[0]] = 1
    scores = u @ u.T
    terms = pos_weight * labels * functional.logsigmoid(scores) + (1 - labels) * functional.logsigmoid(
        -scores
    )
    return -terms.mean()


def dense_logsumexp(q, k=None, skip_diagonal=False):
    scores = q @ (q if k is None else k).T
    is_skipped = torch.eye(*scores.shape, dtype=torch.bool, device=q.device) & skip_diagonal
    return scores.masked_fill(is_skipped, -torch.inf).logsumexp(dim=1)


def logsumexp(q, k=None, **options):
    return ff.pairwise_logsumexp(q, q if k is None else k, **options)


def assert_bce_agrees(u, graph, backend=None, pos_weight=3.0, **tolerance):
    given = {"graph": graph, "pos_weight": pos_weight}
    ours = partial(ff.gram_bce_loss, backend=backend, **given)
    assert_agrees(ours, partial(dense_bce, **given), {"u": u}, **tolerance)


def assert_logsumexp_agrees(q, k, skip_diagonal, backend=None, **tolerance):
    ours = partial(logsumexp, skip_diagonal=skip_diagonal, backend=backend)
    inputs = {"q": q} if k is None else {"q": q, "k": k}
    assert_agrees(ours, partial(dense_logsumexp, skip_diagonal=skip_diagonal), inputs, **tolerance)


def both_losses(u, k, graph, backend=None):
    rows = logsumexp(u, skip_diagonal=True, backend=backend) + logsumexp(u, k, backend=backend)
    return ff.gram_bce_loss(u, graph, 3.0, backend=backend) + rows.square().mean()


def with_gradients(function, *inputs):
    out = function(*inputs)
    return out, *torch.autograd.grad(out.sum(), inputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_matches_dense(where, dtype):
    backend, device = where
    u, k = points(70, 9, dtype, device), points(23, 9, dtype, device)
    graph = random_graph(70, 600, device)
    assert graph.has_duplicates and not graph.is_symmetric
    assert_bce_agrees(u, graph, backend)
    assert_logsumexp_agrees(u, None, True, backend)
    assert_logsumexp_agrees(u, k, False, backend)
    with torch.no_grad():
        found = ff.gram_bce_loss(u, graph, backend=backend), logsumexp(u, backend=backend)
    assert_matches(found[0], dense_bce(u.double(), graph))
    assert {each.dtype for each in found} == {torch.promote_types(dtype, torch.float32)}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_reference(dtype):
    u, k, graph = points(37, 9, dtype), points(23, 9, dtype), random_graph()
    assert_bce_agrees(u, graph, "reference")
    assert_logsumexp_agrees(u, k, True, "reference")


@needs_triton
def test_triton_serves_the_edges_too():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert_bce_agrees(points(5, 3, device=device), random_graph(5, 8, device), "triton")


def test_it_is_torchs_cross_entropy_whatever_the_weights():
    edge_index, u = torch.randint(37, (2, 200)), points(37, 9)
    labels = torch.eye(37).index_put((edge_index[1], edge_index[0]), torch.ones(()))
    expected = functional.binary_cross_entropy_with_logits(u @ u.T, labels, pos_weight=torch.tensor(5.0))
    assert_matches(ff.gram_bce_loss(u, ff.Graph(edge_index, 37, torch.rand(200).round()), 5), expected)


@given(
    nodes=st.integers(1, 70),
    edges=st.integers(0, 300),
    width=st.integers(0, 20),
    kind=st.sampled_from(["as given", "both ways", "undirected", "with loops"]),
)
@example(nodes=1, edges=0, width=1, kind="as given")
@example(nodes=1, edges=3, width=3, kind="as given")
@example(nodes=40, edges=0, width=5, kind="undirected")
@settings(max_examples=25)
def test_any_graph(where, nodes, edges, width, kind):
    torch.manual_seed(0)
    edge_index = torch.randint(nodes, (2, edges), device=where[1])
    if kind == "both ways":
        edge_index = torch.cat([edge_index, edge_index.flip(0)], dim=1)
    graph = {"undirected": ff.Graph.undirected, "with loops": ff.Graph}.get(kind, as_given)(edge_index, nodes)
    assert_bce_agrees(points(nodes, width, device=where[1]), graph, where[0])


@given(
    rows=st.integers(2, 70),
    columns=st.none() | st.integers(2, 100),
    width=st.integers(0, 20),
    skip_diagonal=st.booleans(),
    is_mild=st.booleans(),
)
@example(rows=1, columns=None, width=3, skip_diagonal=False, is_mild=True)
@example(rows=1, columns=90, width=3, skip_diagonal=True, is_mild=False)
@example(rows=70, columns=3, width=3, skip_diagonal=True, is_mild=True)
@settings(max_examples=25)
def test_any_shape(where, rows, columns, width, skip_diagonal, is_mild):
    torch.manual_seed(0)
    q, k = (count and points(count, width, device=where[1]) for count in (rows, columns))
    with patch.object(pairwise_tiles, "_LARGEST_MILD_SCORE", 32 if is_mild else -1):
        assert_logsumexp_agrees(q, k, skip_diagonal, where[0])


@pytest.mark.parametrize("onednn", [False, True])
def test_tiles_of_the_real_size(monkeypatch, onednn):
    monkeypatch.undo()
    monkeypatch.setattr(pairwise_tiles, "_HAS_ONEDNN", onednn and torch.backends.mkldnn.is_available())
    u = points(1101, 9)
    assert_bce_agrees(u, random_graph(1101, 5000), pos_weight=200.0)
    assert_logsumexp_agrees(u, None, True)
    assert_logsumexp_agrees(u, points(900, 9), True)


@needs_triton
@pytest.mark.parametrize("is_hopper", [False, True])
@pytest.mark.parametrize(("nodes", "width"), [(270, 5), (35, 130)], ids=["spans", "wide"])
def test_triton_shares_out_columns_and_channels(monkeypatch, nodes, width, is_hopper):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if is_hopper and device == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    if device == "cpu":
        interpret_like_a_gpu(monkeypatch)
    card = Card(is_hopper, (227 if is_hopper else 99) * 1024, 2)
    monkeypatch.setattr("fastfagcn.kernels.pairwise_launch.card_of", lambda device: card)
    u = points(nodes, width, device=device)
    assert_bce_agrees(u, random_graph(nodes, 4 * nodes, device), "triton", pos_weight=30.0)
    assert_logsumexp_agrees(u, None, True, "triton")
    assert_logsumexp_agrees(points(3, width, device=device), u, True, "triton")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [10.0, 30.0, 10_000.0])
def test_a_good_fit_does_not_cancel(where, dtype, size):
    """Two cliques score about +size within and −size between. The edges' scores dwarf the loss."""
    backend, device = where
    side = torch.arange(40, device=device) % 2 * 2 - 1.0
    u = (size / 5) ** 0.5 * side[:, None] * (1 + 0.01 * torch.randn(40, 5, device=device))
    u, graph = u.to(dtype).requires_grad_(), as_given((side[:, None] == side).nonzero().T, 40)
    expected = with_gradients(partial(dense_bce, graph=graph), u.detach().double().requires_grad_())
    assert expected[0] < 1e-4
    loss, gradient = with_gradients(partial(ff.gram_bce_loss, graph=graph, backend=backend), u)
    assert_matches(loss, expected[0])
    if dtype is not torch.float16:  # which cannot hold a gradient this small
        assert_matches(gradient, expected[1])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scores_of_ten_thousand(where, dtype):
    backend, device = where
    # Whole numbers give exact scores. Rounded ones would move the weights of two that nearly tie.
    u, k = (torch.randint(-90, 91, (n, 7), device=device).to(dtype).requires_grad_() for n in (37, 23))
    scores = u.double() @ k.double().T
    assert scores.min() < -10_000 and scores.max() > 10_000
    assert_bce_agrees(u, random_graph(device=device), backend)
    assert_logsumexp_agrees(u, None, True, backend)
    assert_logsumexp_agrees(u, k, False, backend)


@either_symmetry
@pytest.mark.parametrize("scale", [60.0, 1e9])
def test_a_score_far_above_the_rest_gets_all_the_weight_however_it_was_rounded(where, scale, columns):
    backend, device = where
    inputs = [scale * points(count, 27, device=device) for count in (70, columns) if count]
    wide = [x.double() for x in inputs]
    first, second = (wide[0] @ wide[-1].T).fill_diagonal_(-torch.inf).topk(2).values.T
    is_clear = first - second > 0.01 * first
    assert is_clear.sum() > 35
    found = torch.autograd.grad(
        logsumexp(*inputs, skip_diagonal=True, backend=backend)[is_clear].sum(), inputs
    )
    expected = torch.autograd.grad(dense_logsumexp(*wide, skip_diagonal=True)[is_clear].sum(), wide)
    for actual, exact in zip(found, expected, strict=True):
        assert_matches(actual, exact)


@pytest.mark.parametrize("sign", [1, -1])
def test_close_scores_near_ten_thousand_share_their_weight_accurately(where, sign):
    """These scores are exact in float32, so any error is the op's own."""
    backend, device = where
    q, k = (torch.randint(-8, 9, (count, 4), device=device) / 8 for count in (37, 23))
    q[:, 0], k[:, 0] = 100, 100 * sign
    assert_logsumexp_agrees(q.requires_grad_(), k.requires_grad_(), True, backend)
    assert_logsumexp_agrees(q, None, True, backend)


@pytest.mark.parametrize("score", [-31.9, 31.9, -32.1, 32.1, -100.0, 100.0])
def test_scores_on_either_side_of_needing_no_peak(score):
    q = abs(score) ** 0.5 * functional.normalize(1 + 0.1 * torch.randn(37, 4))
    k = (score / abs(score) * q[:23]).requires_grad_()
    wide = [x.detach().double().requires_grad_() for x in (q, k)]
    for scale in (1e-15, 1e15):
        found = with_gradients(lambda *x, scale=scale: scale * logsumexp(*x), q.requires_grad_(), k)
        for actual, exact in zip(found, with_gradients(dense_logsumexp, *wide), strict=True):
            assert_matches(actual, scale * exact)


def test_float16_keeps_the_small_weights_of_a_mean(where):
    backend, device = where
    q = torch.randn(70, 4, dtype=torch.float16, device=device) / 2
    q[:, 0] = 64
    wide, grad = q.double().requires_grad_(), torch.full((70,), 1e-5, device=device)
    (found,) = torch.autograd.grad(logsumexp(q.requires_grad_(), backend=backend), q, grad)
    assert_matches(found, *torch.autograd.grad(dense_logsumexp(wide), wide, grad.double()))


@pytest.mark.parametrize("by_reference", [False, True])
@pytest.mark.parametrize("shape", [(1, None), (1, 1), (4, 1), (4, 0), (0, 4), (0, None)], ids=str)
def test_a_row_with_no_term_gives_minus_infinity_and_no_gradient(where, shape, by_reference):
    backend = "reference" if by_reference else where[0]
    inputs = [points(count, 3, device=where[1]) for count in shape if count is not None]
    out, *gradients = with_gradients(partial(logsumexp, skip_diagonal=True, backend=backend), *inputs)
    q, k = inputs[0].detach(), inputs[-1].detach()
    is_empty = torch.arange(len(q), device=q.device) < (1 if len(k) else len(q))
    assert out.shape == (len(q),) and out[is_empty].eq(-torch.inf).all()
    assert gradients[0][is_empty].eq(0).all()
    if shape == (4, 1):
        assert_matches(out[1:], q[1:] @ k[0])
    assert_matches(gradients[-1], q[~is_empty].sum(dim=0).expand_as(k))


def test_the_mean_of_no_pairs_is_nan_as_in_torch(device):
    graph = as_given(torch.zeros(2, 0, dtype=torch.int64, device=device), 0)
    loss, gradient = with_gradients(partial(ff.gram_bce_loss, graph=graph), points(0, 3, device=device))
    assert loss.isnan() and gradient.shape == (0, 3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_spoils_its_own_row_and_the_loss(where):
    backend, device = where
    q, k = points(37, 4, device=device).detach(), points(23, 4, device=device)
    q[0, 1] = torch.nan
    out = logsumexp(q, k, backend=backend)
    assert out[0].isnan() and ff.gram_bce_loss(q, random_graph(37, 9, device), backend=backend).isnan()
    assert_matches(out[1:], dense_logsumexp(q[1:].double(), k.double()))


def test_infinite_scores_give_what_torch_gives():
    q, k = torch.tensor([[torch.inf], [-torch.inf], [1.0]]), torch.ones(20, 1)
    torch.testing.assert_close(logsumexp(q, k), dense_logsumexp(q, k))


@pytest.mark.parametrize("frozen", [0, 1])
def test_one_gradient_only(where, frozen):
    inputs = [points(count, 5, device=where[1]) for count in (37, 23)]
    inputs[frozen].requires_grad_(False)
    assert_logsumexp_agrees(*inputs, True, where[0])


def test_strided_inputs_are_left_alone_and_a_second_backward_repeats(where):
    backend, device = where
    wide = points(74, 10, device=device).detach()
    u, k = wide[::2, ::2].requires_grad_(), wide[:1, :5].expand(9, 5).requires_grad_()
    graph, before = random_graph(device=device), wide.clone()
    assert_bce_agrees(u, graph, backend)
    assert_logsumexp_agrees(u, k, False, backend)
    loss = both_losses(u, k, graph, backend)
    first, second = (torch.autograd.grad(loss, (u, k), retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second)) and torch.equal(wide, before)


def test_pos_weight_may_be_a_tensor(device):
    graph = random_graph(device=device)
    inputs = {"u": points(37, 5, device=device), "pos_weight": torch.full((1,), 4.0, device=device)}
    inputs["pos_weight"].requires_grad_()
    assert_agrees(partial(ff.gram_bce_loss, graph=graph), partial(dense_bce, graph=graph), inputs)


def test_gradcheck():
    inputs = points(18, 2, torch.float64), points(4, 2, torch.float64)
    function = partial(both_losses, graph=random_graph(18, 40))
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_functional_transforms():
    function = partial(both_losses, k=points(4, 2).detach(), graph=random_graph())
    batch = torch.randn(3, 37, 2)
    for u, found in zip(batch, torch.vmap(torch.func.grad(function))(batch), strict=True):
        assert_matches(found, with_gradients(function, u.clone().requires_grad_())[1])


@either_symmetry
def test_registered_ops(device, columns):
    q, k = (count and points(count, 4, torch.bfloat16, device) for count in (20, columns))
    pairs, ops = torch.tensor([[0, 17], [17, 0]], device=device), torch.ops.fastfagcn
    constant, of_rows = (q.detach(), k if k is None else k.detach()), torch.full((20,), 9.0, device=device)
    for op, arguments in [
        (ops.pairwise_logsumexp, (q, k, True, False)),
        (ops.pairwise_logsumexp_backward, (*constant, True, False, of_rows, of_rows, True, k is not None)),
        (ops.pairwise_softplus_sum, (q, pairs, k is None, False)),
        (ops.pairwise_softplus_sum_backward, (constant[0], pairs, True, False)),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_compiles_as_one_graph_for_any_length(device):
    compiled = torch.compile(both_losses, backend="aot_eager", fullgraph=True, dynamic=True)
    for nodes in (20, 31):
        inputs, graph = (
            [points(count, 4, device=device) for count in (nodes, 7)],
            random_graph(nodes, 90, device),
        )
        found, expected = (with_gradients(partial(f, graph=graph), *inputs) for f in (compiled, both_losses))
        for actual, eager in zip(found, expected, strict=True):
            assert_matches(actual, eager)


def test_a_program_exported_without_gradients_can_be_saved_and_trained():
    graph = random_graph()

    class Loss(torch.nn.Module):
        def forward(self, u, k):
            return both_losses(u, k, graph)

    inputs, file = (points(37, 4), points(7, 4)), io.BytesIO()
    torch.export.save(torch.export.export(Loss(), tuple(x.detach() for x in inputs)), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for found, expected in zip(with_gradients(loaded, *inputs), with_gradients(Loss(), *inputs), strict=True):
        assert_matches(found, expected)


@pytest.mark.parametrize("backend", [None, "reference"])
def test_autocast_rounds_the_inputs_alone(device, backend):
    u, k, graph = points(37, 8, device=device), points(7, 8, device=device), random_graph(device=device)
    with torch.autocast(device, torch.bfloat16):
        found = both_losses(u, k, graph, backend)
    assert found.dtype == torch.float32
    assert_matches(found, both_losses(u.bfloat16().double(), k.bfloat16().double(), graph))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_cuda_graph_replays_both_losses(dtype):
    inputs = [points(count, 4, dtype, "cuda") for count in (37, 7)]
    step = partial(with_gradients, partial(both_losses, graph=random_graph(device="cuda")), *inputs)
    step()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        found = [each.detach() for each in step()]
    inputs[0].detach().normal_()
    captured.replay()
    assert all(map(torch.equal, found, step()))


def test_tiles_hold_no_square_matrix():
    u, pairs = points(100, 4).detach(), torch.randint(100, (2, 300))
    with LargestTensor() as largest:
        pairwise_tiles.softplus_sum(u, pairs, True)
        pairwise_tiles.softmax_products(u, None, *pairwise_tiles.exp_sums(u, None, True), True, [True, False])
    assert largest.elements <= 600


def test_meta_tensors_give_the_shape():
    assert logsumexp(torch.empty(5, 3, device="meta"), skip_diagonal=True).shape == (5,)


def test_bad_arguments():
    u, graph = points(37, 4), random_graph()
    edge = torch.tensor([[5], [0]])
    for call, error, message in [
        (lambda: ff.gram_bce_loss(u[1:], graph), ValueError, r"u must have shape \(37, F\)"),
        (lambda: ff.gram_bce_loss(u.long(), graph), TypeError, "u must be float32"),
        (lambda: ff.gram_bce_loss(u, graph.edge_index), TypeError, "graph must be a Graph"),
        (lambda: ff.gram_bce_loss(u, ff.Graph(edge, 37, num_targets=3)), ValueError, "graph must be square"),
        (lambda: ff.gram_bce_loss(u, ff.Graph.bipartite(edge, 37, 37)), ValueError, "graph is bipartite"),
        (lambda: ff.gram_bce_loss(u, graph, "2"), TypeError, "pos_weight must be a number"),
        (lambda: ff.gram_bce_loss(u, graph, torch.inf), ValueError, "pos_weight must be finite"),
        (lambda: ff.gram_bce_loss(u, graph, torch.ones(37)), ValueError, "pos_weight must have one element"),
        (lambda: ff.gram_bce_loss(u, graph, backend="fast"), ValueError, "backend must be"),
        (lambda: ff.pairwise_logsumexp(u[0], u), ValueError, "q must have shape"),
        (lambda: ff.pairwise_logsumexp(u, None), TypeError, "k must be a tensor"),
        (lambda: ff.pairwise_logsumexp(u, u[:, 1:]), ValueError, r"k must have shape \(n, 4\)"),
        (lambda: ff.pairwise_logsumexp(u, u.double()), TypeError, "k must have dtype"),
        (lambda: ff.pairwise_logsumexp(u, u.to("meta")), ValueError, "k is on meta"),
        (lambda: ff.pairwise_logsumexp(u, u, 0.5), TypeError, "skip_diagonal must be True or False"),
        (lambda: ff.pairwise_logsumexp(u, u, backend="fast"), ValueError, "backend must be"),
    ]:
        with pytest.raises(error, match=message):
            call()

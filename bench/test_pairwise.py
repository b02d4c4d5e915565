"""The all-pairs products and a step of GNN-SATA, forward and backward."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch.nn import functional

import fastfagcn as ff
from fastfagcn.data.generate import uniform_edges

from . import pairwise_peers as peers
from .agreement import WrongAnswer, assert_same
from .cases import LIMIT, OURS, Case
from .graphs import Edges
from .sparse_peers import PRODUCTS, SortedEdges

MATMULS = LIMIT + "its seven matmuls"
TF32 = OURS + ", TF32 allowed"
NO_AUGMENTATION = OURS + ", no augmentation"
PAIRS_PER_NODE = 1024
DRAWN = f"{OURS}, {PAIRS_PER_NODE:,} pairs a node"
DENSE_NODES = 10_000
SATA_FEATURES, SATA_CLASSES = 64, 8


@dataclass(frozen=True)
class Size:
    """The part of a case that its `detail` spells out."""

    nodes: int
    kind: str = ""

    def __str__(self):
        return ", ".join(filter(None, [f"n={self.nodes:,}", self.kind]))

    @classmethod
    def of(cls, case):
        nodes, _, kind = case.detail.removeprefix("n=").partition(", ")
        return cls(int(nodes.replace(",", "")), kind)


def plan_products(scope):
    chunks = peers.chunked_peers(scope.device)
    for nodes in scope.pick(
        quick=[32_768 if scope.on_gpu else 4096], standard=[16_384], gpu=[131_072], full=[8192]
    ):
        contenders = [OURS, *chunks, *(["dense"] if nodes < DENSE_NODES else []), MATMULS]
        if scope.name == "quick":
            contenders = [peer for peer in contenders if "compiled" not in peer]
        for width in scope.widths(quick=[64], standard=[32, 128], gpu=[64, 128], full=[16, 100, 256]):
            for dtype in ("float32", "bfloat16") if scope.on_gpu else ("float32",):
                variants = [TF32] if scope.on_gpu and dtype == "float32" else []
                for kind in scope.pick(quick=[""], standard=[""], full=["q is not k"]):
                    yield (
                        Case("all-pairs", "", width, dtype, detail=str(Size(nodes, kind))),
                        contenders + variants,
                    )
    # Memory at n and at 10n.
    for nodes in scope.pick(standard=[6000, 60_000], gpu=[60_000, 600_000]):
        yield Case("all-pairs-growth", width=32, detail=str(Size(nodes))), [OURS]


def plan_unlinked(scope):
    for nodes in scope.pick(quick=[100_000], standard=[200_000, 2_000_000]):
        yield Case("gram-residual", width=32, detail=str(Size(nodes, "product"))), [OURS, *PRODUCTS]
        yield Case("gram-residual", width=32, detail=str(Size(nodes, "loss"))), [OURS]


def plan_sata(scope):
    """Sizes far past those of test_models.py, which has the dense model as a peer."""
    sizes = scope.pick(standard=[2000, 20_000], gpu=[100_000, 1_000_000])
    for nodes in sizes:
        for dtype in ("float32", "bfloat16") if scope.on_gpu else ("float32",):
            yield (
                Case("sata-growth", width=64, dtype=dtype, detail=str(Size(nodes))),
                [OURS, DRAWN, NO_AUGMENTATION],
            )
    # Too many for the exact model on a CPU.
    for nodes in scope.pick(standard=[100_000], gpu=[], full=[100_000, 1_000_000]):
        yield Case("sata-drawn", width=64, detail=str(Size(nodes))), [DRAWN]


def forward_backward(function, arguments, leaves, grad):
    out = function(*arguments)
    return out, *torch.autograd.grad(out, leaves, grad)


def random_rows(case, device, *, scale=1.0, mean=0.0):
    rows = mean + scale * torch.randn(Size.of(case).nodes, case.width, device=device)
    return rows.to(getattr(torch, case.dtype)).requires_grad_()


def random_edges(nodes, device):
    return uniform_edges(nodes, 10 * nodes, seed=0, device=device)


@pytest.fixture
def precision(peer):
    torch.set_float32_matmul_precision("high" if peer == TF32 else "highest")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.plan.with_args(plan_products)
def test_pairwise_matmul(case, peer, device, measure, precision):
    size = Size.of(case)
    work = (7 * 2 * size.nodes**2 * case.width, "FLOP")
    if peer == MATMULS:
        # As many operations in large square products, which is `torch.mm` at its best.
        side = 8192 if device == "cuda" else 1024
        left, right, out = torch.randn(3, side, side, device=device, dtype=getattr(torch, case.dtype))
        whole, rows = divmod(work[0] // (2 * side**2), side)
        lengths = [side] * whole + [rows]
        measure(lambda: [torch.mm(left[:m], right, out=out[:m]) for m in lengths], work=work)
        return

    # Scores have variance 1. Values have a mean, so the few scores on the kink do not upset the check.
    q = random_rows(case, device, scale=case.width**-0.25)
    k = random_rows(case, device, scale=case.width**-0.25) if size.kind else q
    v, grad = (random_rows(case, device, mean=0.5) for _ in range(2))
    leaves = (q, k, v) if size.kind else (q, v)

    def check(found):
        """A sample of rows, in float64."""
        rows = slice(None, None, max(size.nodes // 128, 1))
        wide_q, wide_k, wide_v, wide_grad = (x.detach().double() for x in (q, k, v, grad))
        weights = (wide_q[rows] @ wide_k.T + peers.SHIFT).relu()
        upstream = wide_grad[rows] @ wide_v.T
        if k is q:
            upstream += wide_v[rows] @ wide_grad.T
        grad_v = (wide_k[rows] @ wide_q.T + peers.SHIFT).relu() @ wide_grad
        expected = [weights @ wide_v, ((weights > 0) * upstream) @ wide_k, grad_v]
        sample = [x[rows] for x in (found[0], found[1], found[-1])]
        assert_same(sample, expected, "float16" if peer == TF32 else case.dtype)

    ours = partial(ff.pairwise_matmul, shift=peers.SHIFT)
    product = ours if peer.startswith(OURS) else peers.product_of(peer, device)
    call = partial(forward_backward, product, (q, k, v), leaves, grad.detach())
    measure(call, check=check, work=work, warm_ups=2 if device == "cuda" or "compiled" in peer else 1)


@pytest.mark.plan.with_args(plan_unlinked)
def test_gram_residual(case, peer, device, measure):
    size = Size.of(case)
    edge_index = random_edges(size.nodes, device)
    graph = ff.Graph(edge_index, size.nodes).tune(case.width)
    u, v = random_rows(case, device, scale=size.nodes**-0.5), random_rows(case, device)
    if size.kind == "loss":
        measure(partial(forward_backward, ff.gram_residual_loss, (u, graph), (u,), None), warm_ups=1)
        return
    grad = torch.randn_like(v)
    call = ours = partial(forward_backward, ff.gram_residual_matmul, (u, graph, v), (u, v), grad)
    if peer != OURS:
        arguments = (u, PRODUCTS[peer](SortedEdges(Edges(edge_index, size.nodes))), v)
        call = partial(forward_backward, peers.sparse_gram_residual, arguments, (u, v), grad)
    measure(call, check=lambda found: assert_same(found, ours()))


@pytest.mark.plan.with_args(plan_sata)
def test_sata_step(case, peer, device, measure):
    """Loss, gradients and Adam's update, with ten edges a node. In bfloat16, under autocast."""
    nodes = Size.of(case).nodes
    x, labels = (
        torch.randn(nodes, SATA_FEATURES, device=device),
        torch.randint(SATA_CLASSES, (nodes,), device=device),
    )
    options = {
        "augment": peer != NO_AUGMENTATION,
        "pairs_per_node": PAIRS_PER_NODE if peer == DRAWN else None,
    }
    model = ff.SATA(SATA_FEATURES, case.width, SATA_CLASSES, dropout=0.0, **options).to(device)
    graph = model.prepare(random_edges(nodes, device), nodes)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=case.dtype == "bfloat16"):
            loss = functional.cross_entropy(model(x, graph), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def check(loss):
        if not all(tensor.isfinite().all() for tensor in (loss, *model.parameters())):
            raise WrongAnswer("the step gave a loss or a parameter that is not finite")

    # A step on a million nodes takes many seconds.
    measure(step, check=check, warm_ups=1 if nodes >= 1_000_000 else 2)

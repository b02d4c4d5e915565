"""However a computation is spelled, it reaches the same kernel, and no row is made for an edge."""

import pytest
import torch
from torch.nn import functional as F
from torch_geometric.utils import scatter, softmax

from fastfagcn._compat import BUILT_IN_FUNCTIONS
from fastfagcn.rewriting import sums
from fastfagcn.rewriting.spellings import operation
from tests.rewriting.harness import (
    NODES,
    WIDTH,
    Written,
    compare,
    example,
    is_wholly_fused,
    kernels_in,
    total,
)


def weights(x, j):
    return torch.linspace(-1, 2, len(j), dtype=x.dtype, device=x.device)


def spread(index):
    return index.unsqueeze(1).expand(-1, WIDTH)


def heads(x):
    return x.view(len(x), 3, -1)


def in_statements(m, x, j, i):
    out = torch.zeros(x.size(0), x.size(1), dtype=x.dtype, device=x.device)
    messages = x[j]
    messages *= weights(x, j)[:, None]
    out.index_add_(0, i, messages)
    out /= 2
    return out


def softmax_by_hand(m, x, j, i):
    scores = F.leaky_relu(m.score(x)[j] + x[i, :][:, :1], 0.1).squeeze(1)
    peaks = torch.full((len(x),), -torch.inf, dtype=x.dtype, device=x.device).scatter_reduce(
        0, i, scores, "amax"
    )
    powers = torch.exp(scores - peaks[i])
    return total(x[j] * (powers / total(powers, i)[i])[:, None], i)


def normalised(m, x, j, i):
    roots = total(x.new_ones(len(i)), i).clamp(min=1).rsqrt()
    return total((roots[j] * roots[i]).view(-1, 1) * x[j], i)


SUMS = {
    "subscript": lambda m, x, j, i: total(x[j], i),
    "with a slice": lambda m, x, j, i: total(x[j, :], i),
    "with an ellipsis": lambda m, x, j, i: total(x[..., j, :], i),
    "index_select": lambda m, x, j, i: total(torch.index_select(x, dim=-2, index=j), i),
    "gather": lambda m, x, j, i: total(x.gather(0, spread(j)), i),
    "embedding": lambda m, x, j, i: total(F.embedding(j, x), i),
    "int32": lambda m, x, j, i: total(x[j.int()], i.int()),
    "out of place": lambda m, x, j, i: torch.index_add(x, 0, i, x[j]),
    "onto a sum": lambda m, x, j, i: (2 * x).index_add_(0, i, x[j]),
    "scatter_add": lambda m, x, j, i: torch.zeros_like(x).scatter_add(0, spread(i), x[j]),
    "repeated index": lambda m, x, j, i: torch.zeros_like(x).scatter_add_(
        0, i[:, None].repeat(1, WIDTH), x[j]
    ),
    "index_put": lambda m, x, j, i: torch.zeros_like(x).index_put_((i,), x[j], accumulate=True),
    "mean": lambda m, x, j, i: torch.zeros_like(x).scatter_reduce(
        0, spread(i), x[j], "mean", include_self=False
    ),
    "mean with a zero": lambda m, x, j, i: torch.zeros_like(x).scatter_reduce_(0, spread(i), x[j], "mean"),
    "PyG's mean": lambda m, x, j, i: scatter(x[j], i, 0, len(x), "mean"),
    "counted targets": lambda m, x, j, i: scatter(x[j], i),
    "weights first": lambda m, x, j, i: total(weights(x, j).unsqueeze(1) * x[j], i),
    "weights last": lambda m, x, j, i: total(x[j].mul(weights(x, j).view(-1, 1)), i),
    "expanded weights": lambda m, x, j, i: total(
        torch.mul(x[j], weights(x, j)[:, None].expand(-1, WIDTH)), i
    ),
    "float32 weights": lambda m, x, j, i: total(x[j] * weights(x, j).float()[:, None], i),
    "a mask": lambda m, x, j, i: total(x[j] * (j < i)[:, None], i),
    "divided": lambda m, x, j, i: total(x[j] / (3 + weights(x, j)[:, None]) / 2, i),
    "transposed": lambda m, x, j, i: x.new_zeros(WIDTH, NODES).index_add(1, i, x.t()[:, j] * weights(x, j)),
    "a batch": lambda m, x, j, i: scatter(
        torch.stack([x, x * x])[:, j] * weights(x, j)[:, None], i, 1, NODES
    ),
    "a linear map": lambda m, x, j, i: total(m.square(x[j]).relu(), i),
    "of both ends": lambda m, x, j, i: total(m.pair_map(torch.cat([x[i], x[j] - x[i]], -1)), i),
    "joined": lambda m, x, j, i: total(torch.cat([x[i], x[j].sin()], 1) * weights(x, j)[:, None], i),
    "a norm": lambda m, x, j, i: total(F.layer_norm(x[j], [WIDTH]) / x[i].norm(dim=1, keepdim=True), i),
    "a split": lambda m, x, j, i: total(x[j].chunk(2, 1)[1] * x[i][:, :6], i),
    "einsum": lambda m, x, j, i: total(torch.einsum("e,ef->ef", weights(x, j), x[j]), i),
    "statements": in_statements,
    "normalised": normalised,
}
DOTS = {
    "operator": lambda m, x, j, i: (x[i] * x[j]).sum(-1),
    "functions": lambda m, x, j, i: torch.sum(torch.mul(x[j], m.square(x)[i]), axis=1, keepdims=True),
    "mean": lambda m, x, j, i: (x[i] * m.vector * x[j]).mean(dim=1),
    "einsum": lambda m, x, j, i: torch.einsum("ef,ef->e", x[i], x[j]),
    "vecdot": lambda m, x, j, i: torch.linalg.vecdot(x[i], x[j]),
    "cosine": lambda m, x, j, i: F.cosine_similarity(x[i], x[j]),
    "a linear score": lambda m, x, j, i: m.score(x[i] * x[j]).sigmoid(),
    "heads": lambda m, x, j, i: (heads(x)[i] * heads(x[j])).sum(-1) / 2,
}
FAGCNS = {
    "cat": lambda m, x, j, i: total(m.pair_score(torch.cat([x[i], x[j]], 1)).tanh() * x[j], i),
    "source first": lambda m, x, j, i: total(x[j] * torch.tanh(m.pair_score(torch.hstack([x[j], x[i]]))), i),
    "vectors": lambda m, x, j, i: total(F.tanh(x[i] @ m.vector + m.score(x[j])[:, 0])[:, None] * x[j], i),
}
GATES = {
    "node scores": lambda m, x, j, i: total((m.score(x)[i] - x[j][:, :1]).tanh() * x[j], i),
    "sigmoid": lambda m, x, j, i: total(torch.sigmoid(x[i] + x[j]) * m.square(x)[j], i),
    "an edge's term": lambda m, x, j, i: total((x[:, 0][j] + weights(x, j)).relu()[:, None] * x[j], i),
    "heads": lambda m, x, j, i: total(
        (heads(x)[j] * x[:, :3][i].add(x[:, 3:6][j]).tanh()[..., None]).flatten(1), i
    ),
    "weights for heads": lambda m, x, j, i: total(
        heads(x)[j] * weights(x, j).outer(m.vector[:3])[..., None], i
    ),
    "softmax": lambda m, x, j, i: total(
        softmax(m.pair_score(torch.cat([x[i], x[j]], 1)), i, None, NODES) * x[j], i
    ),
    "softmax by hand": softmax_by_hand,
    "as in GAT": lambda m, x, j, i: total(
        softmax(F.leaky_relu((torch.cat([heads(x)[i], heads(x)[j]], -1) * m.vector[:8]).sum(-1)), i).view(
            -1, 3, 1
        )
        * heads(x)[j],
        i,
    ).relu_(),
}
KINDS = {"spmm": SUMS, "edge_dot": DOTS, "fa_aggregate": FAGCNS, "gated_aggregate": GATES}


@pytest.mark.parametrize(
    "kernel, name", [(kernel, name) for kernel, bodies in KINDS.items() for name in bodies]
)
def test_a_spelling_reaches_its_kernel(kernel, name, monkeypatch):
    monkeypatch.setattr(sums, "FEWEST_WIDE_GATES", 0)
    found = compare(Written(KINDS[kernel][name]), *example())
    assert kernels_in(found) == {kernel}
    assert is_wholly_fused(found), [str(finding) for finding in found]


def test_a_function_that_pyg_has_replaced_is_still_known():
    """The tracer sees it behind PyG's wrapper, if it has run before PyG is imported."""
    node = torch.fx.Graph().call_function(BUILT_IN_FUNCTIONS.index_select)
    assert operation(node) == ("index_select", False)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_torch_scatter(reduce):
    scatter = pytest.importorskip("torch_scatter").scatter
    model = Written(
        lambda m, x, j, i: scatter(x[j] * m.score(x[i]), i, dim=0, dim_size=len(x), reduce=reduce)
    )
    assert is_wholly_fused(compare(model, *example()))


@pytest.mark.parametrize("name", ["normalised", "as in GAT", "cat", "cosine"])
def test_in_float32_on_each_device(name, device):
    body = (SUMS | GATES | FAGCNS | DOTS)[name]
    assert is_wholly_fused(
        compare(Written(body).to(device).float(), *example(dtype=torch.float32, device=device))
    )

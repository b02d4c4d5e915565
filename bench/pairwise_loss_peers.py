"""The all-pairs losses and their gradients as a careful user of plain torch would write them.

Each peer takes a chunk of rows at a time, and runs its backward pass at once. So it holds the scores of one
chunk and makes them only once, where a checkpoint would make them twice.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .compiling import as_named
from .graphs import Edges
from .sparse_peers import CsrProducts, EdgeDot, SortedEdges

Step = Callable[[], tuple[Tensor, ...]]  # It returns the mean loss and its gradients.


def chunked_peers(device: str) -> list[str]:
    """The best length depends on the cache."""
    if device == "cuda":
        return ["chunks of 4096", "compiled chunks of 2048", "compiled chunks of 8192"]
    return ["chunks of 256", "compiled chunks of 64", "compiled chunks of 256"]


def _softplus_sum(rows: Tensor, u: Tensor, first: Tensor) -> Tensor:
    return functional.softplus(rows @ u.T).sum(dtype=torch.float32)


def _logsumexp_sum(rows: Tensor, k: Tensor, first: Tensor) -> Tensor:
    return (rows @ k.T).logsumexp(dim=1).sum(dtype=torch.float32)


def _logsumexp_sum_off_diagonal(rows: Tensor, k: Tensor, first: Tensor) -> Tensor:
    own = first + torch.arange(len(rows), device=rows.device)
    return (rows @ k.T).scatter_(1, own[:, None], -torch.inf).logsumexp(dim=1).sum(dtype=torch.float32)


def _by_chunks(term: Callable, peer: str, q: Tensor, k: Tensor, scale: float) -> Step:
    """`scale` times the sum of `term` over the chunks of q, and its gradients for q and k."""
    length, term = int(peer.split()[-1]), as_named(term, peer, q.device.type)
    # Tensors, since a number would have each chunk compiled anew.
    firsts, upstream = torch.arange(0, len(q), length, device=q.device), torch.tensor(scale, device=q.device)

    def step() -> tuple[Tensor, ...]:
        keys, total = k.detach().requires_grad_(), torch.zeros_like(upstream)
        # Small gradients that were kept between the chunks' scores would stop malloc from reusing those.
        of_rows = torch.zeros_like(q)
        for first, chunk, out in zip(firsts, q.detach().split(length), of_rows.split(length), strict=True):
            chunk.grad = out
            loss = term(chunk.requires_grad_(), keys, first)
            loss.backward(upstream)
            total += loss.detach()
        return scale * total, of_rows, keys.grad  # type: ignore[return-value]

    return step


def cross_entropy(peer: str, u: Tensor, edge_index: Tensor, pos_weight: float) -> Step:
    """Softplus over all pairs, and a correction on edges that have no repeats, by the vendor's products."""
    scale, ones = len(u) ** -2, torch.ones(edge_index.shape[1], device=u.device)
    products = CsrProducts(SortedEdges(Edges(edge_index, len(u)), ones))
    all_pairs = _by_chunks(_softplus_sum, peer, u, u, scale)

    def step() -> tuple[Tensor, ...]:
        loss, of_rows, of_columns = all_pairs()
        scores = EdgeDot.apply(products, u, u)
        edges = scale * (pos_weight * functional.softplus(-scores) - functional.softplus(scores)).sum()
        return loss + edges.detach(), of_rows + of_columns + torch.autograd.grad(edges, u)[0]

    return step


def logsumexp(peer: str, q: Tensor, k: Tensor) -> Step:
    """The mean over the rows. If k is q, the diagonal is left out."""
    if k is not q:
        return _by_chunks(_logsumexp_sum, peer, q, k, 1 / len(q))
    all_pairs = _by_chunks(_logsumexp_sum_off_diagonal, peer, q, q, 1 / len(q))

    def step() -> tuple[Tensor, ...]:
        loss, of_rows, of_columns = all_pairs()
        return loss, of_rows + of_columns

    return step

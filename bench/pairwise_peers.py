"""relu(QKᵀ + shift) V and (2UUᵀ − Ā) V as a careful user of plain torch would write them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .compiling import compiled
from .sparse_peers import Products, Spmm

SHIFT = -0.5
Product = Callable[[Tensor, Tensor, Tensor], Tensor]


def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.T).add_(SHIFT).relu_() @ v


def _checkpointed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return checkpoint(dense, q, k, v, use_reentrant=False, preserve_rng_state=False)


def _by_chunks(product: Product, rows: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.cat([product(chunk, k, v) for chunk in q.split(rows)])


def chunked_peers(device: str) -> list[str]:
    """Each recomputes a chunk of rows in the backward pass. The best length depends on the cache."""
    if device == "cuda":
        return ["chunks of 4096", "compiled chunks of 2048", "compiled chunks of 8192"]
    return ["chunks of 64", "chunks of 256", "chunks of 1024", "compiled chunks of 256"]


def product_of(peer: str, device: str) -> Product:
    if peer == "dense":
        return dense
    product = compiled(_checkpointed, device) if "compiled" in peer else _checkpointed
    return partial(_by_chunks, product, int(peer.split()[-1]))


def sparse_gram_residual(u: Tensor, products: Products, v: Tensor) -> Tensor:
    """(2UUᵀ − Ā) V, for Ā sorted in both directions."""
    return u @ (2 * (u.T @ v)) - Spmm.apply(products, products.edges.weights, v)

"""link(QKᵀ + shift) V and its gradients, one tile of scores at a time, on torch's own matmul.

`k=None` means that k is q. The scores are then symmetric, and each tile serves for its mirror image too.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastfagcn._compat import onednn_linear

# On a CPU, a tile of scores and one of their gradients stay in cache. On a GPU, a tile outlasts its launches.
_CPU_TILE_SIDE = 768
_DEVICE_TILE_SIDE = 8192
# A matmul may add its terms one by one, so longer sums lose accuracy.
LONGEST_SUM = 8192
# `torch.mm` calls MKL, which leaves AVX-512 unused on AMD processors. The oneDNN inside torch uses it on all.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_NARROWEST_FOR_ONEDNN = 8


def forward(q: Tensor, k: Tensor | None, v: Tensor, link: str, shift: float) -> Tensor:
    values = _factor(v)
    out = _new_sum(len(q), v)
    for rows, columns, weights in _weight_tiles(q, k, link, shift):
        _add_product(out[rows], weights, values[columns])
        if k is None and rows != columns:
            _add_product(out[columns], weights.T, values[rows])
    return out.to(v.dtype)


def backward(
    grad: Tensor, q: Tensor, k: Tensor | None, v: Tensor, link: str, shift: float, needs: list[bool]
) -> list[Tensor]:
    """Those of the gradients of q, k and v that `needs` asks for."""
    needs_q, needs_k, needs_v = needs
    grads, queries = _factor(grad), _factor(q)
    keys = queries if k is None else _factor(k)
    grad_q = _new_sum(len(queries), q) if needs_q else None
    grad_k = _new_sum(len(keys), q) if needs_k else None
    grad_v = _new_sum(len(keys), v) if needs_v else None
    # The gradient of weight ij is left_i·right_j. With symmetry, that of ji is added to it.
    left, right = grads, _factor(v)
    if k is None and needs_q:
        left, right = torch.cat([left, right], dim=1), torch.cat([right, left], dim=1)

    for rows, columns, weights in _weight_tiles(q, k, link, shift):
        is_mirrored = k is None and rows != columns
        if grad_v is not None:
            _add_product(grad_v[columns], weights.T, grads[rows])
            if is_mirrored:
                _add_product(grad_v[rows], weights, grads[columns])
        if not (needs_q or needs_k):
            continue
        slopes = _matmul(left[rows], right[columns].T)
        if link == "relu":
            torch.ops.aten.threshold_backward(slopes, weights, 0, grad_input=slopes)
        else:
            torch.ops.aten.sigmoid_backward(slopes, weights, grad_input=slopes)
        if grad_q is not None:
            _add_product(grad_q[rows], slopes, keys[columns])
        grad_columns = grad_q if is_mirrored else grad_k
        if grad_columns is not None:
            _add_product(grad_columns[columns], slopes.T, queries[rows])
    return [total.to(v.dtype) for total in (grad_q, grad_k, grad_v) if total is not None]


def _weight_tiles(
    q: Tensor, k: Tensor | None, link: str, shift: float
) -> Iterator[tuple[slice, slice, Tensor]]:
    """link(QKᵀ + shift) by tiles. If k is q, none lies below the diagonal."""
    queries = _factor(q)
    keys = queries if k is None else _factor(k)
    if shift:
        queries, keys = _with_shift(queries, keys, shift)
    height, width = _tile_shape(queries, keys)
    for top in range(0, len(queries), height):
        rows = slice(top, top + height)
        for left in range(top if k is None else 0, len(keys), width):
            columns = slice(left, left + width)
            scores = _matmul(queries[rows], keys[columns].T)
            yield rows, columns, scores.relu_() if link == "relu" else scores.sigmoid_()


def _with_shift(q: Tensor, k: Tensor, shift: float) -> tuple[Tensor, Tensor]:
    """Extra channels whose product is the shift, which saves a pass over each tile."""
    # 16-bit floats need a second channel for the rounding of the first, and rows of whole 16 bytes.
    extra = 1 if q.itemsize > 2 else 2 + -(q.shape[1] + 2) % 8
    shifts = q.new_zeros((len(q), extra))
    shifts[:, 0].fill_(shift)
    if extra > 1:
        shifts[:, 1] = shift - shifts[:, 0].float()
    return torch.cat([q, shifts], dim=1), torch.cat([k, k.new_ones((len(k), extra))], dim=1)


def _tile_shape(q: Tensor, k: Tensor) -> tuple[int, int]:
    """Square, unless one side is short: then the other grows, to keep the number of calls low."""
    side = _CPU_TILE_SIDE if q.is_cpu else _DEVICE_TILE_SIDE
    height = min(len(q), side * side // min(len(k), side), LONGEST_SUM)
    return height, min(len(k), side * side // min(len(q), side), LONGEST_SUM)


def _factor(matrix: Tensor) -> Tensor:
    """Most CPUs multiply 16-bit floats far more slowly than float32."""
    return (matrix.float() if matrix.is_cpu and matrix.itemsize == 2 else matrix).contiguous()


def _new_sum(rows: int, like: Tensor) -> Tensor:
    return like.new_zeros((rows, like.shape[1]), dtype=torch.promote_types(like.dtype, torch.float32))


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    # Not `addmm_`, which may add each term straight to the total, and lose digits.
    total.add_(_matmul(left, right))


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, whatever the state of autocast."""
    narrowest = min(*left.shape, right.shape[1])
    on_onednn = left.is_cpu and left.dtype is torch.float32 and _HAS_ONEDNN and torch.backends.mkldnn.enabled
    if not on_onednn or narrowest < _NARROWEST_FOR_ONEDNN:
        return torch.mm(left, right, out=left.new_empty((len(left), right.shape[1])))
    # oneDNN reads its second factor in either layout, but would copy a transposed first one.
    if left.is_contiguous():
        return onednn_linear(left, right.T)
    return onednn_linear(right.T.contiguous(), left).T

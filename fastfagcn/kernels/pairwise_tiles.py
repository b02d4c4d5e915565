"""Sums over the scores QKᵀ, one tile at a time, on torch's own matmul: link(QKᵀ + shift) V, and the losses.

`k=None` means that k is q. The scores are then symmetric, and each tile serves for its mirror image too.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fastfagcn._compat import onednn_linear
from fastfagcn.checks import accumulator_dtype

# On a CPU, a tile of scores and one of their gradients stay in cache. On a GPU, a tile outlasts its launches.
_CPU_TILE_SIDE = 768
_DEVICE_TILE_SIDE = 8192
# A matmul may add its terms one by one, so longer sums lose accuracy.
LONGEST_SUM = 8192
# `torch.mm` calls MKL, which leaves AVX-512 unused on AMD processors. The oneDNN inside torch uses it on all.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_NARROWEST_FOR_ONEDNN = 8
_LOG2_E = math.log2(math.e)
# Within this, exp(score), its sums and their inverses all stay far inside the range of float32.
_LARGEST_MILD_SCORE = 32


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


def softplus_sum(u: Tensor, skipped: Tensor, with_product: bool) -> tuple[Tensor, Tensor | None]:
    """Σ softplus(u_i·u_j) and, if asked, sigmoid(UUᵀ) U. Both leave out the pairs in `skipped`.

    That is (2, S), and may have repeats. Each of its pairs is left out in both orders.
    """
    points = _widened(u)
    sums, product = points.new_zeros(len(u)), torch.zeros_like(points) if with_product else None
    skip = _skipper(skipped, points)
    for rows, columns, scores in _score_tiles(points, points, is_symmetric=True):
        skip(scores, rows.start, columns.start)
        weights = scores.sigmoid()
        sums[rows].add_(_sum_softplus(scores, weights), alpha=1 if rows == columns else 2)
        if product is not None:
            _add_product(product[rows], weights, points[columns])
            if rows != columns:
                _add_product(product[columns], weights.T, points[rows])
    return sums.sum(), product


def exp_sums(q: Tensor, k: Tensor | None, skip_diagonal: bool) -> tuple[Tensor, Tensor]:
    """A peak for each row, and Σ_j exp(q_i·k_j − peak_i). It is the largest score, or 0 if that is safe."""
    queries = _widened(q)
    keys, sums = queries if k is None else _widened(k), queries.new_zeros(len(q))
    if _are_scores_mild(queries, keys):
        for rows, columns, exponents in _score_tiles(_LOG2_E * queries, keys, k is None, skip_diagonal):
            terms = exponents.exp2_()
            sums[rows].add_(terms.sum(dim=1))
            if k is None and rows != columns:
                sums[columns].add_(terms.sum(dim=0))
        return torch.zeros_like(sums), sums

    # Peaks stay finite, so that subtracting one from an infinite score gives no NaN.
    largest = torch.finfo(sums.dtype).max
    peaks = torch.full_like(sums, -largest)

    def add(own: slice, scores: Tensor, dim: int, out: Tensor | None) -> None:
        raised = scores.amax(dim).clamp_max_(largest).clamp_min_(peaks[own])
        terms = _exp_(torch.sub(scores, raised.unsqueeze(dim), out=out))
        sums[own].mul_(_exp_(peaks[own] - raised)).add_(terms.sum(dim))
        peaks[own] = raised

    for rows, columns, scores in _score_tiles(queries, keys, k is None, skip_diagonal):
        if k is None and rows != columns:
            add(columns, scores, 0, None)
        add(rows, scores, 1, scores)
    return peaks, sums


def softmax_products(
    q: Tensor, k: Tensor | None, peaks: Tensor, factors: Tensor, skip_diagonal: bool, needs: list[bool]
) -> list[Tensor]:
    """Those of WK and WᵀQ that `needs` asks for, with W_ij = factor_i exp(q_i·k_j − peak_i).

    If k is q, the one result is their sum.
    """
    queries = _widened(q)
    keys = queries if k is None else _widened(k)
    of_q, of_k = (
        torch.zeros_like(x) if wanted else None for x, wanted in zip((queries, keys), needs, strict=True)
    )
    is_mild = _are_scores_mild(queries, keys)
    scaled = _LOG2_E * queries if is_mild else queries
    for rows, columns, scores in _score_tiles(scaled, keys, k is None, skip_diagonal):
        is_mirrored, own = k is None and rows != columns, factors[rows, None]
        if is_mild:
            weights = scores.exp2_().mul_(own + factors[columns] if is_mirrored else own)
        else:
            weights = _exp_(scores - peaks[rows, None]).mul_(own)
            if is_mirrored:
                weights.addcmul_(_exp_(scores.sub_(peaks[columns])), factors[columns])
        if of_q is not None:
            _add_product(of_q[rows], weights, keys[columns])
        if (of_columns := of_q if k is None else of_k) is not None:
            _add_product(of_columns[columns], weights.T, queries[rows])
    return [total for total in (of_q, of_k) if total is not None]


def _sum_softplus(scores: Tensor, sigmoids: Tensor) -> Tensor:
    """Each row's sum, as Σ relu(s) − log(1 − tail) with tail = sigmoid(−|s|). It overwrites the scores."""
    sums = scores.relu_().sum(dim=1)
    one = scores.new_ones(())
    tails = torch.minimum(torch.sub(one, sigmoids, out=scores), sigmoids, out=scores)
    # The logarithm is the slowest step, so two tails share one: (1 − a)(1 − b) is 1 − lerp(a, 1, b). A third
    # round would bring the merged tails so close to 1 that they lose digits.
    for _ in range(2):
        if tails.shape[1] % 2 == 0:
            first, second = tails.chunk(2, dim=1)
            tails = first.lerp(one, second)
    return sums.sub_(tails.neg_().log1p_().sum(dim=1))


def _are_scores_mild(queries: Tensor, keys: Tensor) -> bool:
    """Whether exp needs no peak subtracted, as for unit rows at a temperature of 0.04 or more.

    That saves most passes over a tile. On another device than the CPU, asking would mean waiting for it.
    """
    return queries.is_cpu and bool(queries.norm(dim=1).max() * keys.norm(dim=1).max() <= _LARGEST_MILD_SCORE)


def _exp_(exponents: Tensor) -> Tensor:
    """On a CPU torch's `exp` can take four times as long as `exp2`, and far longer where it underflows."""
    return exponents.mul_(_LOG2_E).exp2_() if exponents.is_cpu else exponents.exp_()


def _skipper(pairs: Tensor, points: Tensor) -> Callable[[Tensor, int, int], None]:
    """A function that takes a tile of PPᵀ with its first row and column, and sets these pairs in it to −∞."""
    if not points.is_cpu:
        # Finding one tile's pairs would wait for the device. Its tiles are large, so each looks at all pairs.
        rows, columns = torch.cat([pairs, pairs.flip(0)], dim=1)

        def skip_among_all(scores: Tensor, top: int, left: int) -> None:
            (height, width), i, j = scores.shape, rows - top, columns - left
            limits = torch.where((i >= 0) & (i < height) & (j >= 0) & (j < width), -math.inf, math.inf)
            places = (i * width + j) % scores.numel()
            scores.view(-1).scatter_reduce_(0, places, limits.to(scores.dtype), "amin")

        return skip_among_all

    side = _tile_shape(points, points)[0]
    across, low, high = -(-len(points) // side), torch.minimum(*pairs), torch.maximum(*pairs)
    tiles, order = (low // side * across + high // side).sort()
    low, high = low.index_select(0, order), high.index_select(0, order)

    def skip_sorted(scores: Tensor, top: int, left: int) -> None:
        tile = top // side * across + left // side
        first, last = torch.searchsorted(tiles, tiles.new_tensor([tile, tile + 1])).tolist()
        i, j = low[first:last] - top, high[first:last] - left
        scores[i, j] = -math.inf
        if top == left:
            scores[j, i] = -math.inf

    return skip_sorted


def _weight_tiles(
    q: Tensor, k: Tensor | None, link: str, shift: float
) -> Iterator[tuple[slice, slice, Tensor]]:
    """link(QKᵀ + shift) by tiles."""
    queries = _factor(q)
    keys = queries if k is None else _factor(k)
    if shift:
        queries, keys = _with_shift(queries, keys, shift)
    for rows, columns, scores in _score_tiles(queries, keys, k is None):
        yield rows, columns, scores.relu_() if link == "relu" else scores.sigmoid_()


def _score_tiles(
    queries: Tensor, keys: Tensor, is_symmetric: bool, skip_diagonal: bool = False
) -> Iterator[tuple[slice, slice, Tensor]]:
    """QKᵀ by tiles. If it is symmetric, none lies below the diagonal. A skipped score is −∞."""
    height, width = _tile_shape(queries, keys)
    for top in range(0, len(queries), height):
        rows = slice(top, top + height)
        for left in range(top if is_symmetric else 0, len(keys), width):
            columns = slice(left, left + width)
            scores = _matmul(queries[rows], keys[columns].T)
            if skip_diagonal and -height < top - left < width:
                scores.diagonal(top - left).fill_(-math.inf)
            yield rows, columns, scores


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


def _widened(matrix: Tensor) -> Tensor:
    """For the losses. A matmul in 16 bits would round a score of 10,000 by several units."""
    return matrix.to(accumulator_dtype(matrix.dtype)).contiguous()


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

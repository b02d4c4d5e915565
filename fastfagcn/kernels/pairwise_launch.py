"""The functions of pairwise_tiles.py on Triton kernels. `k=None` means that k is q."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

from fastfagcn.kernels.pairwise_tiling import (
    Tiling,
    Work,
    card_of,
    choose_tiling,
    float32_parts,
    fuses,
    halves_values,
    padded_width,
    span_length,
)
from fastfagcn.kernels.pairwise_triton import (
    MAGNITUDE_PROGRAMS,
    OUTPUT_CHANNELS,
    magnitude_kernel,
    pairwise_kernel,
    split_kernel,
)

_BLOCK = 2048


class _Operand(NamedTuple):
    """A matrix in the form that pairwise_triton.py describes."""

    data: Tensor
    unit: Tensor | None
    width: int
    padded: int


class _Loss(NamedTuple):
    """What a loss adds to a pass, whose values are then its keys. See `pairwise_kernel`."""

    with_sums: bool = False
    skip_diagonal: bool = False
    skipped: Tensor | None = None
    # The peaks and factors of a softmax along each row, and of one along each column.
    own: tuple[Tensor | None, Tensor | None] = (None, None)
    other: tuple[Tensor | None, Tensor | None] = (None, None)


def forward(q: Tensor, k: Tensor | None, v: Tensor, link: str, shift: float) -> Tensor:
    with _on_device_of(q):
        queries = _operand(q)
        keys = queries if k is None else _operand(k)
        return _run(queries, keys, _operand(v), None, link, shift, product=True)[0]


def backward(
    grad: Tensor, q: Tensor, k: Tensor | None, v: Tensor, link: str, shift: float, needs: list[bool]
) -> list[Tensor]:
    """Those of the gradients of q, k and v that `needs` asks for."""
    needs_q, needs_k, needs_v = needs
    with _on_device_of(q):
        if k is None:
            return _symmetric_backward(grad, _operand(q), v, link, shift, needs_q, needs_v)
        queries, keys, values, grads = map(_operand, (q, k, v, grad))
        # The scores' transpose swaps q with k, and v with the gradient.
        by_rows = _run(queries, keys, values, grads, link, shift, slope=needs_q)
        return by_rows + _run(keys, queries, grads, values, link, shift, product=needs_v, slope=needs_k)


def softplus_sum(u: Tensor, skipped: Tensor, with_product: bool) -> tuple[Tensor, Tensor | None]:
    with _on_device_of(u):
        points, skipped = _operand(u), torch.cat([skipped, skipped.flip(0)], dim=1)
        *product, sums = _run_loss(points, points, "sigmoid", _Loss(True, skipped=skipped), with_product)
    return sums.sum(), product[0] if with_product else None


def exp_sums(q: Tensor, k: Tensor | None, skip_diagonal: bool) -> tuple[Tensor, Tensor]:
    with _on_device_of(q):
        queries = _operand(q)
        keys = queries if k is None else _operand(k)
        sums, peaks = _run_loss(queries, keys, "exp", _Loss(True, skip_diagonal), product=False)
    highest = peaks.amax(dim=0)  # Each span of columns has found peaks of its own.
    return highest, sums.mul_(peaks.sub_(highest).exp_()).sum(dim=0)


def softmax_products(
    q: Tensor, k: Tensor | None, peaks: Tensor, factors: Tensor, skip_diagonal: bool, needs: list[bool]
) -> list[Tensor]:
    loss, softmax = _Loss(skip_diagonal=skip_diagonal), (peaks.contiguous(), factors.contiguous())
    with _on_device_of(q):
        queries = _operand(q)
        if k is None:  # A row then holds all the terms of its gradient, so one pass does.
            return _run_loss(queries, queries, "exp", loss._replace(own=softmax, other=softmax), product=True)
        keys = _operand(k)
        by_rows = _run_loss(queries, keys, "exp", loss._replace(own=softmax), product=needs[0])
        return by_rows + _run_loss(keys, queries, "exp", loss._replace(other=softmax), product=needs[1])


def _run_loss(q: _Operand, k: _Operand, link: str, loss: _Loss, product: bool) -> list[Tensor]:
    return _run(q, k, k, None, link, 0.0, product=product, loss=loss)


def _list_skipped(
    pairs: Tensor, num_rows: int, num_columns: int, span: int, tiling: Tiling
) -> tuple[Tensor, Tensor, Tensor]:
    """The pairs in a form that a row can follow with one cursor, as it goes from tile to tile.

    A row's part of a tile is numbered row · tiles + tile. The results are the ascending numbers of the parts
    that have a pair, a bit for each of their columns, and where each span and row starts in those two lists.
    They end with numbers that no part has, so that no size depends on the data and no cursor leaves them.
    """
    tiles = triton.cdiv(num_columns, tiling.columns)
    places = (pairs[0] * (tiles * tiling.columns) + pairs[1]).sort().values
    parts, is_new = places // tiling.columns, places.diff(prepend=places[:1] - 1) != 0
    entries = (parts.diff(prepend=parts[:1]) != 0).cumsum(0)
    ids = places.new_full((len(places) + 1,), torch.iinfo(torch.int64).max).scatter_(0, entries, parts)
    bits = torch.zeros_like(ids).index_add_(0, entries, is_new.long() << places % tiling.columns)
    first_tiles = torch.arange(0, tiles, span // tiling.columns, device=pairs.device)
    firsts = torch.arange(num_rows, device=pairs.device) * tiles + first_tiles[:, None]
    return ids, bits, torch.searchsorted(ids, firsts)


def _symmetric_backward(
    grad: Tensor, points: _Operand, v: Tensor, link: str, shift: float, needs_q: bool, needs_v: bool
) -> list[Tensor]:
    """With symmetric scores, a row holds all the terms of its gradients, so one pass needs no atomics."""

    def run(grads: Tensor, values: Tensor) -> list[Tensor]:
        operands = points, points, _operand(grads), _operand(values)
        return _run(*operands, link, shift, product=needs_v, slope=needs_q, symmetric=needs_q)

    parts = points.data.shape[1] // points.padded
    if not (needs_q and halves_values(points.padded, padded_width(v.shape[1]), parts, card_of(v.device))):
        return run(grad, v)
    first, second = map(run, grad.split(64, dim=1), v.split(64, dim=1))
    grad_q = first[0].add_(second[0])
    return [grad_q, torch.cat([first[1], second[1]], dim=1)] if needs_v else [grad_q]


@contextmanager
def _on_device_of(tensor: Tensor) -> Iterator[None]:
    with torch.cuda.device_of(tensor):
        if tensor.is_cuda:
            # A tensor descriptor needs a current context, which a thread has only after a call like this.
            torch.cuda.set_device(tensor.device)
        yield


def _operand(matrix: Tensor) -> _Operand:
    matrix = matrix.contiguous()
    count, width = matrix.shape
    padded = padded_width(width)
    if matrix.dtype != torch.float32:
        if padded != width or matrix.data_ptr() % 16:
            matrix = functional.pad(matrix, (0, padded - width))
        return _Operand(matrix, None, width, padded)

    parts = float32_parts()
    data = matrix.new_empty((count, parts * padded), dtype=torch.float16)
    programs = triton.cdiv(count * padded, _BLOCK)
    magnitudes, unit = matrix.new_empty(min(programs, MAGNITUDE_PROGRAMS.value)), matrix.new_empty(1)
    magnitude_kernel[(len(magnitudes),)](matrix, magnitudes, matrix.numel(), _BLOCK)
    split_kernel[(programs,)](matrix, magnitudes, data, unit, count * padded, width, padded, parts, _BLOCK)
    return _Operand(data, unit, width, padded)


def _run(
    q: _Operand, k: _Operand, v: _Operand, g: _Operand | None, link: str, shift: float,
    *, product: bool = False, slope: bool = False, symmetric: bool = False, loss: _Loss | None = None,
) -> list[Tensor]:  # fmt: skip
    """The slope, the product, the sums and the peaks of pairwise_kernel: whichever are asked for.

    The last two have a row for each span. All results of a loss are in float32.
    """
    is_loss, loss = loss is not None, loss or _Loss()
    if not (product or slope or loss.with_sums):
        return []
    card = card_of(q.data.device)
    work = Work(
        k.padded, v.padded, q.data.shape[1] // q.padded, q.unit is not None, product, slope, symmetric
    )
    if product and slope and not fuses(work, card):
        slopes = _run(q, k, v, g, link, shift, slope=True, symmetric=symmetric)
        return slopes + _run(q, k, v, None, link, shift, product=True)

    # All passes of a loss take one tiling, so that they round a score alike.
    tiling = choose_tiling(work._replace(product=product or is_loss), card)
    num_rows, num_columns = len(q.data), len(k.data)
    row_blocks = triton.cdiv(num_rows, tiling.rows)
    channel_blocks = triton.cdiv(v.padded if product else k.padded, OUTPUT_CHANNELS.value)
    channel_blocks = channel_blocks if product or slope else 1
    span = span_length(row_blocks * channel_blocks, num_columns, tiling, card)
    spans = triton.cdiv(num_columns, span)
    dtype = torch.float32 if work.scaled or is_loss else q.data.dtype
    # A mean's gradient makes weights near 1/n², which float16 cannot hold.
    scales_weights = work.scaled or (is_loss and q.data.dtype is torch.float16)

    def new_sums(width: int) -> Tensor:
        if spans == 1:
            return q.data.new_empty((num_rows, width), dtype=dtype)
        return q.data.new_empty((spans, num_rows, width), dtype=torch.float32)

    def tiles(operand: _Operand | None, rows: int, is_read: bool = True) -> Tensor | TensorDescriptor | None:
        if operand is None or not is_read:
            return None
        if not card.is_hopper:
            return operand.data
        count, stride = operand.data.shape
        return TensorDescriptor(
            operand.data, [count, stride], [stride, 1], [rows, min(operand.padded, tiling.depth)]
        )

    products, slopes_out = new_sums(v.width) if product else None, new_sums(k.width) if slope else None
    row_sums = q.data.new_empty((spans, num_rows), dtype=torch.float32) if loss.with_sums else None
    peaks = torch.empty_like(row_sums) if row_sums is not None and link == "exp" else None
    listed = (
        None if loss.skipped is None else _list_skipped(loss.skipped, num_rows, num_columns, span, tiling)
    )
    pairwise_kernel[(row_blocks, channel_blocks, spans)](
        tiles(q, tiling.rows), tiles(g, tiling.rows, slope), tiles(v, tiling.rows, symmetric),
        tiles(k, tiling.columns), tiles(v, tiling.columns, not is_loss), tiles(g, tiling.columns, symmetric),
        q.unit, k.unit, v.unit, g.unit if g and slope else None, products, slopes_out,
        row_sums, peaks, *loss.own, *loss.other, *(listed or (None, None, None)),
        -shift, num_rows, num_columns, span, k.width, v.width,
        work.keys, work.values, work.parts, work.scaled, link, product, slope, symmetric,
        loss.skip_diagonal, scales_weights,
        tiling.rows, tiling.columns, tiling.depth, card.is_hopper,
        num_warps=tiling.warps, num_stages=tiling.stages, enable_fp_fusion=True,
    )  # fmt: skip
    results = [sums for sums in (slopes_out, products) if sums is not None]
    results = results if spans == 1 else [sums.sum(dim=0).to(dtype) for sums in results]
    return results + [by_span for by_span in (row_sums, peaks) if by_span is not None]

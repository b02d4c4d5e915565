"""link(QKᵀ + shift) V and its gradients on Triton kernels. `k=None` means that k is q."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

from fastfagcn.kernels.pairwise_tiling import (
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
    *, product: bool = False, slope: bool = False, symmetric: bool = False,
) -> list[Tensor]:  # fmt: skip
    """The slope, then the product, of pairwise_kernel: whichever are asked for."""
    if not (product or slope):
        return []
    card = card_of(q.data.device)
    work = Work(
        k.padded, v.padded, q.data.shape[1] // q.padded, q.unit is not None, product, slope, symmetric
    )
    if product and slope and not fuses(work, card):
        slopes = _run(q, k, v, g, link, shift, slope=True, symmetric=symmetric)
        return slopes + _run(q, k, v, None, link, shift, product=True)

    tiling = choose_tiling(work, card)
    num_rows, num_columns = len(q.data), len(k.data)
    row_blocks = triton.cdiv(num_rows, tiling.rows)
    channel_blocks = triton.cdiv(v.padded if product else k.padded, OUTPUT_CHANNELS.value)
    span = span_length(row_blocks * channel_blocks, num_columns, tiling, card)
    spans = triton.cdiv(num_columns, span)
    dtype = torch.float32 if work.scaled else q.data.dtype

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
    pairwise_kernel[(row_blocks, channel_blocks, spans)](
        tiles(q, tiling.rows), tiles(g, tiling.rows, slope), tiles(v, tiling.rows, symmetric),
        tiles(k, tiling.columns), tiles(v, tiling.columns), tiles(g, tiling.columns, symmetric),
        q.unit, k.unit, v.unit, g.unit if g and slope else None, products, slopes_out,
        -shift, num_rows, num_columns, span, k.width, v.width,
        work.keys, work.values, work.parts, work.scaled, link, product, slope, symmetric,
        tiling.rows, tiling.columns, tiling.depth, card.is_hopper,
        num_warps=tiling.warps, num_stages=tiling.stages, enable_fp_fusion=True,
    )  # fmt: skip
    results = [sums for sums in (slopes_out, products) if sums is not None]
    return results if spans == 1 else [sums.sum(dim=0).to(dtype) for sums in results]

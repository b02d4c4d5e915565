"""Triton kernels for the passes over nodes that come before and after a gather."""

# Triton reads annotations as part of its own language.
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _store_terms(terms, scales, row, node, present, score):
    scale = tl.full(node.shape, 1, score.dtype) if scales is None else tl.load(scales + node, present, 0)
    tl.store(terms + 2 * row, score, present)
    tl.store(terms + 2 * row + 1, scale, present)


@triton.jit(do_not_specialize=["planes", "rows", "columns"])
def prepare_nodes(
    x, padded, row_scale, column_scale, row_terms, column_terms, gate, bias, row_scores, column_scores,
    planes, rows, columns,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, ACC: tl.constexpr,
    HEADS: tl.constexpr, BATCHED: tl.constexpr,
):  # fmt: skip
    """Fills the node terms, and copies x to rows that start at 16-byte boundaries, each if it is given."""
    node = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_row, is_column = node < rows * planes, node < columns * planes
    as_target = tl.zeros((ROWS, TILE), ACC)
    as_source = tl.zeros((ROWS, TILE), ACC)
    if gate is not None or padded is not None:
        for first in range(0, WIDTH, TILE):
            channels = first + tl.arange(0, TILE)[None, :]
            features = tl.load(x + node * WIDTH + channels, is_column & (channels < WIDTH), 0.0)
            if padded is not None:
                tl.store(padded + node * STRIDE + channels, features, is_column & (channels < STRIDE))
            if gate is not None:
                as_target += features.to(ACC) * tl.load(gate + channels, channels < WIDTH, 0)
                as_source += features.to(ACC) * tl.load(gate + WIDTH + channels, channels < WIDTH, 0)
    if row_terms is not None:
        row_score, column_score = tl.sum(as_target, 1, keep_dims=True), tl.sum(as_source, 1, keep_dims=True)
        if bias is not None:
            row_score += tl.load(bias)
        if row_scores is not None:
            row_score = tl.load(row_scores + node, is_row, 0)
        if column_scores is not None:
            column_score = tl.load(column_scores + node, is_column, 0)
        row, of_row, of_column = node, node // HEADS, node // HEADS
        if BATCHED:
            of_row, of_column = node % tl.maximum(rows, 1), node % tl.maximum(columns, 1)
            if gate is not None:  # A target is scored with the source that it also is.
                row, of_row, is_row = (
                    node // columns * rows + of_column,
                    of_column,
                    is_column & (of_column < rows),
                )
        _store_terms(row_terms, row_scale, row, of_row, is_row, row_score)
        _store_terms(column_terms, column_scale, node, of_column, is_column, column_score)


@triton.jit(do_not_specialize=["count"])
def differentiate_targets(
    grad, slopes, out, saved_softmax, terms, softmax_terms, grad_scores, count,
    WIDTH: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, ACC: tl.constexpr,
):  # fmt: skip
    """The gradient of given target scores, G·S, and the softmax's backward terms, from D = G·out."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    with_slopes, with_out = tl.zeros((ROWS, TILE), ACC), tl.zeros((ROWS, TILE), ACC)
    for first in range(0, WIDTH, TILE):
        channels = first + tl.arange(0, TILE)[None, :]
        here, inside = row * WIDTH + channels, (row < count) & (channels < WIDTH)
        of_row = tl.load(grad + here, inside, 0.0).to(ACC)
        if slopes is not None:
            with_slopes += of_row * tl.load(slopes + here, inside, 0.0).to(ACC)
        if out is not None:
            with_out += of_row * tl.load(out + here, inside, 0.0).to(ACC)
    present = row < count
    tl.store(grad_scores + row, tl.sum(with_slopes, 1, keep_dims=True), present)
    if out is not None:
        factor = tl.load(saved_softmax + 2 * row + 1, present, 0)
        scale = factor * tl.load(terms + 2 * row + 1, present, 0)
        tl.debug_barrier()  # Several threads hold a copy of each row's scale, and all must have read it.
        tl.store(terms + 2 * row + 1, scale, present)
        tl.store(softmax_terms + 2 * row, tl.load(saved_softmax + 2 * row, present, 0), present)
        tl.store(softmax_terms + 2 * row + 1, factor * tl.sum(with_out, 1, keep_dims=True), present)


@triton.jit(do_not_specialize=["rows"])
def sum_gate_gradient(
    x, gate, row_gradients, partial_grad_x, grad_x, sums, rows,
    WIDTH: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, ACC: tl.constexpr, FOR_EPS: tl.constexpr,
):  # fmt: skip
    """Each program sums dg = [da, db]ᵀ x over a fixed share of the nodes, into its row of `sums`.

    For rows wider than a tile it also completes dx = P + da g0 + db g1.
    """
    TILES: tl.constexpr = (WIDTH + TILE - 1) // TILE
    channels = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    kind = rows.to(tl.int64) * TILES
    target_sum = tl.zeros((ROWS, TILE), ACC)
    source_sum = tl.zeros((ROWS, TILE), ACC)
    bias_sum = tl.zeros((ROWS, 1), ACC)
    eps_sum = tl.zeros((ROWS, 1), ACC)
    first = tl.program_id(0).to(tl.int64) * ROWS
    while first < rows:
        node = first + tl.arange(0, ROWS)[:, None]
        inside = (node < rows) & (channels < WIDTH)
        features = tl.load(x + node * WIDTH + channels, inside, 0.0).to(ACC)
        as_target = tl.zeros((ROWS, 1), ACC)
        as_source = tl.zeros((ROWS, 1), ACC)
        for tile in range(TILES):
            gradients = row_gradients + tile * rows.to(tl.int64) + node
            as_source += tl.load(gradients, node < rows, 0)
            as_target += tl.load(gradients + kind, node < rows, 0)
            if FOR_EPS:
                eps_sum += tl.load(gradients + 2 * kind, node < rows, 0)
        target_sum += as_target * features
        source_sum += as_source * features
        bias_sum += as_target
        if TILES > 1:
            grad = tl.load(partial_grad_x + node * WIDTH + channels, inside, 0.0).to(ACC)
            grad += as_target * tl.load(gate + channels, channels < WIDTH, 0)
            grad += as_source * tl.load(gate + WIDTH + channels, channels < WIDTH, 0)
            tl.store(grad_x + node * WIDTH + channels, grad, inside)
        first += tl.num_programs(0) * ROWS
    own = sums + tl.program_id(0).to(tl.int64) * (2 * WIDTH + 2)
    tl.store(own + channels, tl.sum(target_sum, 0, keep_dims=True), channels < WIDTH)
    tl.store(own + WIDTH + channels, tl.sum(source_sum, 0, keep_dims=True), channels < WIDTH)
    tl.store(own + 2 * WIDTH, tl.sum(bias_sum), tl.program_id(1) == 0)
    tl.store(own + 2 * WIDTH + 1, tl.sum(eps_sum), tl.program_id(1) == 0)

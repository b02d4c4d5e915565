"""Triton kernels for the passes over nodes that come before and after a gather."""

# Triton reads annotations as part of its own language.
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def _store_terms(terms, scales, node, count, score):
    scale = tl.full(node.shape, 1, score.dtype) if scales is None else tl.load(scales + node, node < count, 0)
    tl.store(terms + 2 * node, score, node < count)
    tl.store(terms + 2 * node + 1, scale, node < count)


@triton.jit(do_not_specialize=["rows", "columns"])
def prepare_nodes(
    x, padded, row_scale, column_scale, row_terms, column_terms, gate, bias, rows, columns,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, ACC: tl.constexpr,
):  # fmt: skip
    """Fills the node terms, and copies x to rows that start at 16-byte boundaries, each if it is given."""
    node = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    as_target = tl.zeros((ROWS, TILE), ACC)
    as_source = tl.zeros((ROWS, TILE), ACC)
    if gate is not None or padded is not None:
        for first in range(0, WIDTH, TILE):
            channels = first + tl.arange(0, TILE)[None, :]
            features = tl.load(x + node * WIDTH + channels, (node < columns) & (channels < WIDTH), 0.0)
            if padded is not None:
                tl.store(padded + node * STRIDE + channels, features, (node < columns) & (channels < STRIDE))
            if gate is not None:
                as_target += features.to(ACC) * tl.load(gate + channels, channels < WIDTH, 0)
                as_source += features.to(ACC) * tl.load(gate + WIDTH + channels, channels < WIDTH, 0)
    if row_terms is not None:
        target_score = tl.sum(as_target, 1, keep_dims=True)
        if bias is not None:
            target_score += tl.load(bias)
        _store_terms(row_terms, row_scale, node, rows, target_score)
        _store_terms(column_terms, column_scale, node, columns, tl.sum(as_source, 1, keep_dims=True))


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
    plane = rows.to(tl.int64) * TILES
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
            as_target += tl.load(gradients, node < rows, 0)
            as_source += tl.load(gradients + plane, node < rows, 0)
            if FOR_EPS:
                eps_sum += tl.load(gradients + 2 * plane, node < rows, 0)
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

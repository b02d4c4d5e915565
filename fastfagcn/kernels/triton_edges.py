"""Triton kernels that walk edges. csrc/kernels.h states what they compute.

A program takes ROWS items of the schedule, and a thread 16 bytes of one item's row. Values that belong to an
item have shape (ROWS, 1), so each thread computes its own copy and the loop has no cross-lane work.
A pointer that is None removes its code.
"""

# Triton reads annotations as part of its own language.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

_SIZES = ["rows", "columns", "num_items", "num_listed", "num_hubs", "num_chunks", "longest", "threshold"]


@triton.jit
def _item(work, offsets, index, num_items, num_listed, num_hubs, num_chunks, longest):
    """Row, first edge and end edge. The row is negative for no item, and for a hub met as a whole row."""
    listed = index < num_listed
    record = work + 4 * (index + num_hubs)
    implied = (index < num_items) & ~listed
    own_row = (index - num_chunks).to(tl.int32)
    begin = tl.load(record + 1, listed, 0) + tl.load(offsets + own_row, implied, 0)
    end = tl.load(record + 2, listed, 0) + tl.load(offsets + own_row + 1, implied, 0)
    implied &= end - begin <= longest
    row = tl.where(implied, own_row, tl.load(record, listed, -1))
    return row, begin, tl.where(row >= 0, end, begin)


@triton.jit
def _terms(terms, node, present, ACC: tl.constexpr):
    """A node's score and scale."""
    if terms is None:
        score, scale = tl.zeros(node.shape, ACC), tl.full(node.shape, 1, ACC)
    else:
        pair = terms + 2 * node.to(tl.int64)
        score, scale = tl.load(pair, present, 0), tl.load(pair + 1, present, 0)
    return score, scale


@triton.jit
def _tanh(z):
    """The closed form loses its relative accuracy near zero, where the series takes over."""
    closed = 1 - 2 / (tl.exp(2 * z) + 1)
    square = z * z
    if z.dtype == tl.float64:
        return tl.where(square < 1e-8, z - z * square / 3, closed)
    else:
        return tl.where(square < 0.005, z + z * square * (square * (2 / 15) - 1 / 3), closed)


@triton.jit
def _edge(neighbors, edge_ids, key, threshold, begin, end, step, NEEDS_ID: tl.constexpr, DROPS: tl.constexpr):
    """Column, id, and whether the edge exists and survives dropout (reference/dropout.py)."""
    live = step < end - begin
    column = tl.load(neighbors + begin + step, live, 0)
    edge_id = column
    if NEEDS_ID or DROPS:
        edge_id = tl.load(edge_ids + begin + step, live, 0)
    if DROPS:
        mixed = (edge_id.to(tl.uint32) + key.to(tl.uint32)) * 0x9E3779B1
        mixed = (mixed ^ (mixed >> 16) ^ (key >> 32).to(tl.uint32)) * 0x7FEB352D
        mixed = (mixed ^ (mixed >> 15)) * 0x846CA68B
        live &= ((mixed ^ (mixed >> 16)) >> 1).to(tl.int32) > threshold
    return column, edge_id, live


@triton.jit
def _fetch(
    gathered,
    column_terms,
    weights,
    edge,
    channels,
    STRIDE: tl.constexpr,
    ACC: tl.constexpr,
    EVICTION: tl.constexpr,
):
    column, edge_id, live = edge
    features = tl.load(
        gathered + column.to(tl.int64) * STRIDE + channels,
        live & (channels < STRIDE),
        0.0,
        eviction_policy=EVICTION,
    )
    score, weight = _terms(column_terms, column, live, ACC)
    if weights is not None:
        weight *= tl.load(weights + edge_id, live, 0)
    return features, score, weight, live


@triton.jit
def _add(values, slopes, fetched, own_score, GATED: tl.constexpr):
    features, score, weight, live = fetched
    features = features.to(values.dtype)
    if GATED:
        t = _tanh(tl.where(live, own_score + score, 0))
        values += weight * t * features
        slopes += weight * (1 - t * t) * features
    else:
        values += weight * features
    return values, slopes


@triton.jit(do_not_specialize=_SIZES)
def gather_rows(
    offsets, neighbors, edge_ids, work, row_terms, column_terms, seed,
    rows, columns, num_items, num_listed, num_hubs, num_chunks, longest, threshold, survivor: tl.float64,
    gathered, weights, gate, x0, eps_tensor, eps: tl.float64, out, saved_slopes, x, grad_x0,
    partials, row_gradients,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, ACC: tl.constexpr,
    MERGE: tl.constexpr, EVICTION: tl.constexpr,
):  # fmt: skip
    """Sums items or, with MERGE, hubs' partial sums, and writes the results. `x` marks the backward pass."""
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    values = tl.zeros((ROWS, TILE), ACC)
    slopes = tl.zeros((ROWS, TILE), ACC)
    if MERGE:
        row, begin, end = _item(work, offsets, index, num_hubs, num_hubs, 0, 0, longest)
        own_score, own_scale = _terms(row_terms, row, row >= 0, ACC)
        for done in range(0, tl.max(end - begin), 4):
            for step in tl.static_range(4):
                chunk = begin + done + step
                partial = partials + chunk.to(tl.int64) * 2 * STRIDE + channels
                present = (chunk < end) & (channels < STRIDE)
                values += tl.load(partial, present, 0)
                if saved_slopes is not None:
                    slopes += tl.load(partial + STRIDE, present, 0)
    else:
        row, begin, end = _item(work, offsets, index, num_items, num_listed, num_hubs, num_chunks, longest)
        own_score, own_scale = _terms(row_terms, row, row >= 0, ACC)
        key = 0 if seed is None else tl.load(seed)
        IDS: tl.constexpr = weights is not None
        DROPS: tl.constexpr = seed is not None
        GATED: tl.constexpr = gate is not None
        for done in range(0, tl.max(end - begin), 4):  # in three phases, so that four rows are in flight
            edge0 = _edge(neighbors, edge_ids, key, threshold, begin, end, done, IDS, DROPS)
            edge1 = _edge(neighbors, edge_ids, key, threshold, begin, end, done + 1, IDS, DROPS)
            edge2 = _edge(neighbors, edge_ids, key, threshold, begin, end, done + 2, IDS, DROPS)
            edge3 = _edge(neighbors, edge_ids, key, threshold, begin, end, done + 3, IDS, DROPS)
            fetched0 = _fetch(gathered, column_terms, weights, edge0, channels, STRIDE, ACC, EVICTION)
            fetched1 = _fetch(gathered, column_terms, weights, edge1, channels, STRIDE, ACC, EVICTION)
            fetched2 = _fetch(gathered, column_terms, weights, edge2, channels, STRIDE, ACC, EVICTION)
            fetched3 = _fetch(gathered, column_terms, weights, edge3, channels, STRIDE, ACC, EVICTION)
            values, slopes = _add(values, slopes, fetched0, own_score, GATED)
            values, slopes = _add(values, slopes, fetched1, own_score, GATED)
            values, slopes = _add(values, slopes, fetched2, own_score, GATED)
            values, slopes = _add(values, slopes, fetched3, own_score, GATED)
        partial = partials + index * 2 * STRIDE + channels
        tl.store(partial, values, (index < num_chunks) & (channels < STRIDE))
        if saved_slopes is not None:
            tl.store(partial + STRIDE, slopes, (index < num_chunks) & (channels < STRIDE))
        row = tl.where(index < num_chunks, -1, row)

    scale = own_scale * tl.full((), survivor, ACC)
    values *= scale
    slopes *= scale
    here = row.to(tl.int64) * WIDTH + channels
    inside = (row >= 0) & (channels < WIDTH)
    eps_value = tl.full((), eps, ACC) if eps_tensor is None else tl.load(eps_tensor)
    if x is None:
        if x0 is not None:
            values += eps_value * tl.load(x0 + here, inside, 0.0).to(ACC)
        if saved_slopes is not None:
            tl.store(saved_slopes + here, slopes, inside)
    else:  # da = G·S and db = x·Q, and with them dx = P + da g0 + db g1 if this tile is the whole row
        is_target = inside & (row < columns)
        grad = tl.load(gathered + row.to(tl.int64) * STRIDE + channels, is_target, 0.0).to(ACC)
        as_target = tl.sum(grad * tl.load(saved_slopes + here, is_target, 0.0).to(ACC), 1, keep_dims=True)
        as_source = tl.sum(
            tl.where(inside, slopes, 0) * tl.load(x + here, inside, 0.0).to(ACC), 1, keep_dims=True
        )
        plane = tl.num_programs(1).to(tl.int64) * rows
        gradients = row_gradients + tl.program_id(1).to(tl.int64) * rows + row
        tl.store(gradients, as_target, row >= 0)
        tl.store(gradients + plane, as_source, row >= 0)
        if x0 is not None:
            for_eps = tl.sum(grad * tl.load(x0 + here, is_target, 0.0).to(ACC), 1, keep_dims=True)
            tl.store(gradients + 2 * plane, for_eps, row >= 0)
        if grad_x0 is not None:
            tl.store(grad_x0 + here, eps_value * grad, is_target)
        if WIDTH <= TILE:
            values += as_target * tl.load(gate + channels, channels < WIDTH, 0)
            values += as_source * tl.load(gate + WIDTH + channels, channels < WIDTH, 0)
    tl.store(out + here, values, inside)


@triton.jit(do_not_specialize=_SIZES)
def dot_edges(
    offsets, neighbors, edge_ids, work, row_terms, column_terms, seed,
    rows, columns, num_items, num_listed, num_hubs, num_chunks, longest, threshold, survivor: tl.float64,
    gathered, left, out,
    WIDTH: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, ACC: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row, begin, end = _item(work, offsets, index, num_items, num_listed, num_hubs, num_chunks, longest)
    own_score, own_scale = _terms(row_terms, row, row >= 0, ACC)
    key = 0 if seed is None else tl.load(seed)
    for step in range(tl.max(end - begin)):
        column, edge_id, live = _edge(
            neighbors, edge_ids, key, threshold, begin, end, step, True, seed is not None
        )
        products = tl.zeros((ROWS, TILE), ACC)
        for first in range(0, WIDTH, TILE):
            channels = first + tl.arange(0, TILE)[None, :]
            inside = live & (channels < WIDTH)
            own = tl.load(left + row.to(tl.int64) * WIDTH + channels, inside, 0.0).to(ACC)
            products += own * tl.load(gathered + column.to(tl.int64) * WIDTH + channels, inside, 0.0).to(ACC)
        result = tl.sum(products, 1, keep_dims=True) * tl.full((), survivor, ACC)
        if column_terms is not None:
            score, scale = _terms(column_terms, column, live, ACC)
            result *= own_scale * scale * _tanh(own_score + score)
        tl.store(out + edge_id, result, live)

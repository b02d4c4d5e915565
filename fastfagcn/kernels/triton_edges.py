"""Triton kernels that walk edges. csrc/kernels.h states what they compute.

A program takes ROWS items of the schedule, and a thread 16 bytes of one item's row. Values that belong to an
item have shape (ROWS, 1), so each thread computes its own copy and the loop has no cross-lane work.
A pointer that is None removes its code.

A plane is one head of one slice of the batch. Matrices and tables are read as if each plane had rows of its
own. Neighbouring rows of a program take neighbouring heads, so that one fetch of a whole row serves them all.
"""

# Triton reads annotations as part of its own language.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from fastfagcn.kernels.triton_gates import apply_gate, leaky_relu

_SIZES = [
    *("batch", "rows", "columns", "edges", "threshold"),
    *("num_items", "num_listed", "num_hubs", "num_chunks", "longest"),
]


@triton.jit
def _split(index, count, batch, HEADS: tl.constexpr, BATCHED: tl.constexpr):
    """An index into (batch, count, HEADS) as one into `count`, which it may exceed, and a plane."""
    head, index = (index % HEADS).to(tl.int32), index // HEADS
    if BATCHED:
        part = index // count
        return tl.where(part < batch, index - part * count, count), (part.to(tl.int32), head)
    else:
        return index, (tl.zeros_like(head), head)


@triton.jit
def _row_in(plane, index, count, HEADS: tl.constexpr):
    """The row for `index`, in an array that has `count` rows for each plane."""
    part, head = plane
    return (part.to(index.dtype) * count + index) * HEADS + head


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
def _pair(pairs, row, present, ACC: tl.constexpr):
    """A NodeTerm or a SoftmaxTerm. Without a table it is (0, 1)."""
    if pairs is None:
        first, second = tl.zeros(row.shape, ACC), tl.full(row.shape, 1, ACC)
    else:
        pair = pairs + 2 * row.to(tl.int64)
        first, second = tl.load(pair, present, 0), tl.load(pair + 1, present, 0)
    return first, second


@triton.jit
def _edge(
    neighbors, edge_ids, threshold, walked, step,
    HEADS: tl.constexpr, NEEDS_ID: tl.constexpr, DROPS: tl.constexpr,
):  # fmt: skip
    """Its column in the plane, id and place in the lists, whether it exists, and whether dropout keeps it."""
    begin, end, plane, columns, edges, key = walked
    exists = step < end - begin
    column = tl.load(neighbors + begin + step, exists, 0)
    edge_id, is_kept = column, exists
    if NEEDS_ID or DROPS:
        edge_id = tl.load(edge_ids + begin + step, exists, 0)
    if DROPS:
        number = _row_in(plane, edge_id.to(tl.int64), edges, HEADS).to(tl.uint32)
        mixed = (number + key.to(tl.uint32)) * 0x9E3779B1
        mixed = (mixed ^ (mixed >> 16) ^ (key >> 32).to(tl.uint32)) * 0x7FEB352D
        mixed = (mixed ^ (mixed >> 15)) * 0x846CA68B
        is_kept &= ((mixed ^ (mixed >> 16)) >> 1).to(tl.int32) > threshold
    return _row_in(plane, column, columns, HEADS), edge_id, begin + step, exists, is_kept


@triton.jit
def _scalars(
    column_terms, column_softmax, edge_scores, weights, edge, own,
    HEADS: tl.constexpr, GATE: tl.constexpr, LISTED: tl.constexpr,
):  # fmt: skip
    """An edge's score, its weight, the softmax's peak and D, and whether its gate counts."""
    column, edge_id, place, exists, is_kept = edge
    head, own_score, own_peak = own
    counts = exists if GATE == "softmax" else is_kept  # Only a denominator counts a dropped edge.
    score, weight = _pair(column_terms, column, counts, own_score.dtype)
    score = own_score + score
    if edge_scores is not None:
        score += tl.load(edge_scores + edge_id.to(tl.int64) * HEADS + head, counts, 0)
    if weights is not None:
        weight *= tl.load(weights + (place if LISTED else edge_id), counts, 0)
    peak, dot = _pair(column_softmax, column, counts, own_score.dtype)
    if GATE == "softmax":
        peak, weight = tl.where(counts, own_peak + peak, 0), tl.where(is_kept, weight, 0)
    return tl.where(counts, score, 0), weight, peak, dot, counts


@triton.jit
def _fetch(gathered, edge, channels, STRIDE: tl.constexpr, EVICTION: tl.constexpr):
    column, _, _, _, is_kept = edge
    row = gathered + column.to(tl.int64) * STRIDE
    return tl.load(row + channels, is_kept & (channels < STRIDE), 0.0, eviction_policy=EVICTION)


@triton.jit
def _add(sums, features, scalars, negative_slope, GATE: tl.constexpr):
    values, slopes, bare_values, bare_slopes = sums
    score, weight, peak, dot, counts = scalars
    value, slope = apply_gate(score, peak, negative_slope, GATE)
    values += weight * value * features.to(values.dtype)
    slopes += weight * slope * features.to(values.dtype)
    if GATE == "softmax":
        bare_values += tl.where(counts, value, 0)
        bare_slopes += tl.where(counts, slope * dot, 0)
    return values, slopes, bare_values, bare_slopes


@triton.jit(do_not_specialize=_SIZES)
def gather_rows(
    offsets, neighbors, edge_ids, work, row_terms, column_terms, row_softmax, column_softmax, edge_scores,
    seed, batch, rows, columns, edges, num_items, num_listed, num_hubs, num_chunks, longest, threshold,
    survivor: tl.float64, negative_slope: tl.float64,
    gathered, weights, gate, x0, eps_tensor, eps: tl.float64, out, unrounded_out, saved_slopes, x, grad_x0,
    earlier_grad_x0, X0_IS_X: tl.constexpr,
    partials, softmax_partials, row_gradients,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, ACC: tl.constexpr,
    HEADS: tl.constexpr, BATCHED: tl.constexpr, GATE: tl.constexpr,
    LISTED: tl.constexpr, MERGE: tl.constexpr, EVICTION: tl.constexpr,
):  # fmt: skip
    """Sums items or, with MERGE, hubs' partial sums, and writes the results. `x` marks the backward pass."""
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    index, plane = _split(index, num_hubs if MERGE else num_items, batch, HEADS, BATCHED)
    _part, head = plane
    channels = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    values, slopes = tl.zeros((ROWS, TILE), ACC), tl.zeros((ROWS, TILE), ACC)
    bare_values, bare_slopes = tl.zeros((ROWS, 1), ACC), tl.zeros((ROWS, 1), ACC)
    if MERGE:
        node, begin, end = _item(work, offsets, index, num_hubs, num_hubs, 0, 0, longest)
    else:
        node, begin, end = _item(work, offsets, index, num_items, num_listed, num_hubs, num_chunks, longest)
    row, is_first_tile = _row_in(plane, node, rows, HEADS), tl.zeros_like(node) + tl.program_id(1) == 0
    own_score, own_scale = _pair(row_terms, row, node >= 0, ACC)
    if MERGE:
        for done in range(0, tl.max(end - begin), 4):
            for step in tl.static_range(4):
                exists = begin + done + step < end
                chunk = _row_in(plane, (begin + done + step).to(tl.int64), num_chunks, HEADS)
                partial = partials + chunk * 2 * STRIDE + channels
                values += tl.load(partial, exists & (channels < STRIDE), 0)
                if saved_slopes is not None or x is not None:
                    slopes += tl.load(partial + STRIDE, exists & (channels < STRIDE), 0)
                if GATE == "softmax":
                    of_values, of_slopes = _pair(softmax_partials, chunk, exists, ACC)
                    bare_values, bare_slopes = bare_values + of_values, bare_slopes + of_slopes
    else:
        own_peak, _ = _pair(row_softmax, row, node >= 0, ACC)
        own, leak = (head, own_score, own_peak), tl.full((), negative_slope, ACC)
        walked = begin, end, plane, columns, edges, tl.zeros((), tl.int64) if seed is None else tl.load(seed)
        IDS: tl.constexpr = (weights is not None and not LISTED) or edge_scores is not None
        DROPS: tl.constexpr = seed is not None
        for done in range(0, tl.max(end - begin), 4):  # in phases, so that four rows are in flight
            edge0 = _edge(neighbors, edge_ids, threshold, walked, done, HEADS, IDS, DROPS)
            edge1 = _edge(neighbors, edge_ids, threshold, walked, done + 1, HEADS, IDS, DROPS)
            edge2 = _edge(neighbors, edge_ids, threshold, walked, done + 2, HEADS, IDS, DROPS)
            edge3 = _edge(neighbors, edge_ids, threshold, walked, done + 3, HEADS, IDS, DROPS)
            row0 = _fetch(gathered, edge0, channels, STRIDE, EVICTION)
            row1 = _fetch(gathered, edge1, channels, STRIDE, EVICTION)
            row2 = _fetch(gathered, edge2, channels, STRIDE, EVICTION)
            row3 = _fetch(gathered, edge3, channels, STRIDE, EVICTION)
            of0 = _scalars(
                column_terms, column_softmax, edge_scores, weights, edge0, own, HEADS, GATE, LISTED
            )
            of1 = _scalars(
                column_terms, column_softmax, edge_scores, weights, edge1, own, HEADS, GATE, LISTED
            )
            of2 = _scalars(
                column_terms, column_softmax, edge_scores, weights, edge2, own, HEADS, GATE, LISTED
            )
            of3 = _scalars(
                column_terms, column_softmax, edge_scores, weights, edge3, own, HEADS, GATE, LISTED
            )
            sums = _add((values, slopes, bare_values, bare_slopes), row0, of0, leak, GATE)
            sums = _add(sums, row1, of1, leak, GATE)
            sums = _add(sums, row2, of2, leak, GATE)
            values, slopes, bare_values, bare_slopes = _add(sums, row3, of3, leak, GATE)
        chunk, is_chunk = _row_in(plane, index, num_chunks, HEADS), index < num_chunks
        partial = partials + chunk * 2 * STRIDE + channels
        tl.store(partial, values, is_chunk & (channels < STRIDE))
        if saved_slopes is not None or x is not None:
            tl.store(partial + STRIDE, slopes, is_chunk & (channels < STRIDE))
        if GATE == "softmax":
            tl.store(softmax_partials + 2 * chunk, bare_values, is_chunk & is_first_tile)
            tl.store(softmax_partials + 2 * chunk + 1, bare_slopes, is_chunk & is_first_tile)
        node = tl.where(is_chunk, -1, node)

    scale = own_scale * tl.full((), survivor, ACC)
    if row_softmax is not None:
        factor = tl.where(bare_values == 0, 0, 1 / bare_values)
        tl.store(row_softmax + 2 * row.to(tl.int64) + 1, factor, (node >= 0) & is_first_tile)
        scale *= factor
    values *= scale
    slopes *= scale
    here = row.to(tl.int64) * WIDTH + channels
    inside = (node >= 0) & (channels < WIDTH)
    eps_value = tl.full((), eps, ACC) if eps_tensor is None else tl.load(eps_tensor)
    if x is None:
        if row_softmax is not None:  # before rounding, as da = G·(S − out Σt′) is a small difference
            slopes -= factor * bare_slopes * values
        if x0 is not None:
            values += eps_value * tl.load(x0 + here, inside, 0.0).to(ACC)
        if saved_slopes is not None:
            tl.store(saved_slopes + here, slopes, inside)
        if unrounded_out is not None:
            tl.store(unrounded_out + here, values, inside)
    else:  # db = x·Q, less Σ t′ D under the softmax
        products = tl.where(inside, slopes, 0) * tl.load(x + here, inside, 0.0).to(ACC)
        as_source = tl.sum(products, 1, keep_dims=True) - tl.where(is_first_tile, bare_slopes, 0)
        all_rows = rows.to(tl.int64) * batch * HEADS
        gradients, kind = row_gradients + tl.program_id(1) * all_rows + row, tl.num_programs(1) * all_rows
        tl.store(gradients, as_source, node >= 0)
        if gate is not None:  # da = G·S, and with both dx = P + da g0 + db g1 if this tile is the whole row
            target, is_target = _row_in(plane, node, columns, HEADS).to(tl.int64), inside & (node < columns)
            there = target * WIDTH + channels
            grad = tl.load(gathered + target * STRIDE + channels, is_target, 0.0).to(ACC)
            as_target = tl.sum(
                grad * tl.load(saved_slopes + there, is_target, 0.0).to(ACC), 1, keep_dims=True
            )
            tl.store(gradients + kind, as_target, node >= 0)
            if x0 is not None:
                for_eps = tl.sum(grad * tl.load(x0 + there, is_target, 0.0).to(ACC), 1, keep_dims=True)
                tl.store(gradients + 2 * kind, for_eps, node >= 0)
            for_x0 = eps_value * grad
            if earlier_grad_x0 is not None:
                for_x0 += tl.load(earlier_grad_x0 + there, is_target, 0.0).to(ACC)
            if grad_x0 is not None:
                tl.store(grad_x0 + there, for_x0, is_target)
            if X0_IS_X:
                values += for_x0
            if WIDTH <= TILE:
                values += as_target * tl.load(gate + channels, channels < WIDTH, 0)
                values += as_source * tl.load(gate + WIDTH + channels, channels < WIDTH, 0)
    tl.store(out + here, values, inside)


@triton.jit(do_not_specialize=_SIZES)
def find_peaks(
    offsets, neighbors, edge_ids, work, row_terms, column_terms, row_softmax, column_softmax, edge_scores,
    seed, batch, rows, columns, edges, num_items, num_listed, num_hubs, num_chunks, longest, threshold,
    survivor: tl.float64, negative_slope: tl.float64, softmax_partials,
    WIDTH: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, ACC: tl.constexpr,
    HEADS: tl.constexpr, BATCHED: tl.constexpr, GATE: tl.constexpr, MERGE: tl.constexpr,
):  # fmt: skip
    """The largest exponent of each item's softmax or, with MERGE, of each hub's. It reads TILE at a time."""
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    index, plane = _split(index, num_items, batch, HEADS, False)
    _part, head = plane
    # It starts finite, so that scores of minus infinity mask their edges.
    peak = tl.full(
        (ROWS, TILE), -1.7976931348623157e308 if tl.float64 == ACC else -3.4028234663852886e38, ACC
    )
    steps = tl.arange(0, TILE)[None, :]
    if MERGE:
        node, begin, end = _item(work, offsets, index, num_hubs, num_hubs, 0, 0, longest)
        for done in range(0, tl.max(end - begin), TILE):
            chunk, exists = (begin + done + steps).to(tl.int64), begin + done + steps < end
            found = tl.load(softmax_partials + 2 * _row_in(plane, chunk, num_chunks, HEADS), exists, 0)
            peak = tl.where(exists & (found > peak), found, peak)
    else:
        node, begin, end = _item(work, offsets, index, num_items, num_listed, num_hubs, num_chunks, longest)
        own_score, _own_scale = _pair(row_terms, _row_in(plane, node, rows, HEADS), node >= 0, ACC)
        own = head, own_score, tl.zeros_like(own_score)
        walked = begin, end, plane, columns, edges, threshold
        for done in range(0, tl.max(end - begin), TILE):
            edge = _edge(
                neighbors, edge_ids, threshold, walked, done + steps, HEADS, edge_scores is not None, False
            )
            score, _, _, _, exists = _scalars(
                column_terms, None, edge_scores, None, edge, own, HEADS, GATE, False
            )
            found = leaky_relu(score, tl.full((), negative_slope, ACC))
            peak = tl.where(exists & (found > peak), found, peak)
    largest = tl.max(peak, 1, keep_dims=True)
    if not MERGE:
        tl.store(softmax_partials + 2 * _row_in(plane, index, num_chunks, HEADS), largest, index < num_chunks)
        node = tl.where(index < num_chunks, -1, node)
    tl.store(row_softmax + 2 * _row_in(plane, node.to(tl.int64), rows, HEADS), largest, node >= 0)


@triton.jit(do_not_specialize=_SIZES)
def dot_edges(
    offsets, neighbors, edge_ids, work, row_terms, column_terms, row_softmax, column_softmax, edge_scores,
    seed, batch, rows, columns, edges, num_items, num_listed, num_hubs, num_chunks, longest, threshold,
    survivor: tl.float64, negative_slope: tl.float64, gathered, weights, left, out,
    WIDTH: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, ACC: tl.constexpr,
    HEADS: tl.constexpr, BATCHED: tl.constexpr, GATE: tl.constexpr,
    LISTED: tl.constexpr, OF_SLOPES: tl.constexpr,
):  # fmt: skip
    """Each edge goes through the planes in order. A softmax comes only with the backward walk."""
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    node, begin, end = _item(work, offsets, index, num_items, num_listed, num_hubs, num_chunks, longest)
    key = tl.zeros((), tl.int64) if seed is None else tl.load(seed)
    for step in range(tl.max(end - begin)):
        total, slot = tl.zeros((ROWS, 1), ACC), out + tl.load(edge_ids + begin + step, step < end - begin, 0)
        for turn in range(batch if BATCHED else HEADS):
            head = tl.zeros_like(node) + turn % HEADS
            plane = tl.zeros_like(node) + turn // HEADS, head
            row = _row_in(plane, node, rows, HEADS)
            own_score, own_scale = _pair(row_terms, row, node >= 0, ACC)
            walked = begin, end, plane, columns, edges, key
            edge = _edge(neighbors, edge_ids, threshold, walked, step, HEADS, True, seed is not None)
            column, edge_id, _place, exists, is_kept = edge
            products = tl.zeros((ROWS, TILE), ACC)
            for first in range(0, WIDTH, TILE):
                channels = first + tl.arange(0, TILE)[None, :]
                inside = is_kept & (channels < WIDTH)
                of_row = tl.load(left + row.to(tl.int64) * WIDTH + channels, inside, 0.0).to(ACC)
                products += of_row * tl.load(
                    gathered + column.to(tl.int64) * WIDTH + channels, inside, 0.0
                ).to(ACC)
            own = head, own_score, tl.zeros_like(own_score)
            score, weight, peak, dot, _ = _scalars(
                column_terms, column_softmax, edge_scores, weights, edge, own, HEADS, GATE, LISTED
            )
            value, slope = apply_gate(score, peak, tl.full((), negative_slope, ACC), GATE)
            product = tl.sum(products, 1, keep_dims=True) * (tl.full((), survivor, ACC) * own_scale * weight)
            total += value * product
            if OF_SLOPES:
                product = product - dot if GATE == "softmax" else product
                tl.store(out + edge_id.to(tl.int64) * HEADS + head, slope * product, exists)
        if not OF_SLOPES:
            tl.store(slot, total, step < end - begin)

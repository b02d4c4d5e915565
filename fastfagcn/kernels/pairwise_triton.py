"""The Triton kernels of link(QKᵀ + shift) V and the all-pairs losses. pairwise_launch.py launches them.

An operand is a matrix of 16-bit floats, padded to a whole number of tiles in width. A float32 matrix is
first divided by a power of two, its *unit*, that brings it into float16's range. It is then stored as one
float16 *part*, or as two side by side, high and low, whose sum keeps 22 bits.
"""

# Triton reads annotations as part of its own language.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

MAGNITUDE_PROGRAMS = tl.constexpr(512)
OUTPUT_CHANNELS = tl.constexpr(128)
_LARGEST = tl.constexpr(3.4028234663852886e38)  # of float32
# Lengths vary from call to call, and are not worth a compilation each.
_LENGTHS = ["num_rows", "num_columns", "span", "size"]


@triton.jit
def _float16_scale(largest):
    """The power of two that takes `largest` into [2^14, 2^15), and its inverse."""
    exponent = tl.minimum(tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 15), 254)
    scale = ((268 - exponent) << 23).to(tl.float32, bitcast=True)
    return scale, ((exponent - 14) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _split(scaled):
    high = scaled.to(tl.float16)
    return high, (scaled - high.to(tl.float32)).to(tl.float16)


@triton.jit(do_not_specialize=_LENGTHS)
def magnitude_kernel(matrix, magnitudes, size, BLOCK: tl.constexpr):
    """Each program's largest finite magnitude. A NaN or infinity must not cost the other rows their scale."""
    largest = tl.zeros((BLOCK,), tl.float32)
    for start in range(tl.program_id(0).to(tl.int64) * BLOCK, size, tl.num_programs(0) * BLOCK):
        places = start + tl.arange(0, BLOCK).to(tl.int64)
        magnitude = tl.abs(tl.load(matrix + places, places < size, 0.0))
        largest = tl.maximum(largest, tl.where(magnitude < float("inf"), magnitude, 0.0))
    tl.store(magnitudes + tl.program_id(0), tl.max(largest))


@triton.jit(do_not_specialize=_LENGTHS)
def split_kernel(
    matrix, magnitudes, operand, unit, size, width,
    PADDED: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write a float32 matrix as an operand, and its unit. `size` counts the elements of one part."""
    # The same grid ran magnitude_kernel, up to its limit of programs.
    slots = tl.arange(0, MAGNITUDE_PROGRAMS)
    scale, inverse = _float16_scale(tl.max(tl.load(magnitudes + slots, slots < tl.num_programs(0), 0.0)))
    if tl.program_id(0) == 0:
        tl.store(unit, inverse)
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rows, columns = places // PADDED, places % PADDED
    values = tl.load(matrix + rows * width + columns, (places < size) & (columns < width), 0.0)
    high, low = _split(values * scale)
    destination = operand + rows * (PARTS * PADDED) + columns
    tl.store(destination, high, places < size)
    if PARTS == 2:
        tl.store(destination + PADDED, low, places < size)


@triton.jit
def _load(
    operand, top, count, left,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """The (high, low) parts of a tile, with zeros past the operand's `count` rows."""
    if TMA:
        high = operand.load([top, left])
        low = operand.load([top, WIDTH + left]) if PARTS == 2 else high
    else:
        rows = tl.arange(0, ROWS)[:, None]
        corner = operand + tl.cast(top, tl.int64) * (PARTS * WIDTH) + left
        places = corner + (rows * (PARTS * WIDTH) + tl.arange(0, CHANNELS)[None, :])
        high = tl.load(places, rows < count - top, 0.0)
        low = tl.load(places + WIDTH, rows < count - top, 0.0) if PARTS == 2 else high
    return high, low


@triton.jit
def _dot(left, right, total, PARTS: tl.constexpr):
    """total + left·right. The small terms go first, while the sum is too small to truncate them."""
    if PARTS == 2:
        total = tl.dot(left[1], right[0], total)
        total = tl.dot(left[0], right[1], total)
    return tl.dot(left[0], right[0], total)


@triton.jit
def _row_dots(own, other, total, PARTS: tl.constexpr, COMMUTES: tl.constexpr = False):
    """total + own·otherᵀ. With COMMUTES, swapping the two gives the transpose bit for bit."""
    transposed = tl.trans(other[0]), tl.trans(other[1])
    if COMMUTES and PARTS == 2:
        # Triton would fold a plain addition into one of the dots, which would then round differently.
        small = tl.fma(tl.dot(own[1], transposed[0]), 1.0, tl.dot(own[0], transposed[1], total))
        total = tl.dot(own[0], transposed[0], small)
    else:
        total = _dot(own, transposed, total, PARTS)
    return total


@triton.jit
def _wide_row_dots(
    own, top, num_rows, other, start, num_columns, total,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, TMA: tl.constexpr,
    COMMUTES: tl.constexpr = False,
):  # fmt: skip
    """total + the dot products of rows too wide to stay in shared memory, read DEPTH channels at a time."""
    for left in range(0, WIDTH, DEPTH):
        own_tile = _load(own, top, num_rows, left, total.shape[0], DEPTH, WIDTH, PARTS, TMA)
        other_tile = _load(other, start, num_columns, left, total.shape[1], DEPTH, WIDTH, PARTS, TMA)
        if PARTS == 2:
            total += _row_dots(own_tile, other_tile, tl.zeros_like(total), PARTS, COMMUTES)
        else:
            total = _row_dots(own_tile, other_tile, total, PARTS)
    return total


@triton.jit
def _accumulate(total, weights, tile, PARTS: tl.constexpr, SCALED: tl.constexpr):
    """total + weights·tile, for float32 weights."""
    if SCALED:
        scale, inverse = _float16_scale(tl.max(tl.abs(weights), axis=1))
        # Tensor cores truncate as they add, which would bias a long sum. So they sum one tile only.
        total += _dot(_split(weights * scale[:, None]), tile, tl.zeros_like(total), PARTS) * inverse[:, None]
    else:
        total = tl.dot(weights.to(tile[0].dtype), tile[0], total)
    return total


@triton.jit
def _store(out, tile, top, num_rows, left, width):
    """Each span of columns has a matrix of its own in `out`."""
    rows = top + tl.arange(0, tile.shape[0])[:, None]
    channels = left + tl.arange(0, tile.shape[1])[None, :]
    places = (tl.program_id(2).to(tl.int64) * num_rows + rows) * width + channels
    tl.store(out + places, tile.to(out.dtype.element_ty), (rows < num_rows) & (channels < width))


@triton.jit
def _without_listed(scores, tile_ids, skipped_ids, skipped_bits, cursors):
    """The scores with −∞ for the listed pairs, and each row's cursor moved on if the tile has any."""
    is_listed = tl.load(skipped_ids + cursors) == tile_ids
    bits = tl.load(skipped_bits + cursors, is_listed, 0)
    is_skipped = (bits[:, None] >> tl.arange(0, scores.shape[1])[None, :]) & 1 != 0
    return tl.where(is_skipped, float("-inf"), scores), cursors + is_listed.to(tl.int64)


@triton.jit
def _softmax_weights(scores, peaks, factors):
    # No score is above its peak, unless a card has rounded it otherwise than when the peak was found.
    return factors * tl.exp(tl.minimum(scores - peaks, 0.0))


@triton.jit(do_not_specialize=_LENGTHS)
def pairwise_kernel(
    own_q, own_g, own_v, k, v, g, q_unit, k_unit, v_unit, g_unit, product, slope,
    sums, peaks, own_peaks, own_factors, other_peaks, other_factors, skipped_ids, skipped_bits, first_skipped,
    threshold, num_rows, num_columns, span, key_width, value_width,
    KEYS: tl.constexpr, VALUES: tl.constexpr, PARTS: tl.constexpr, SCALED: tl.constexpr,
    LINK: tl.constexpr, PRODUCT: tl.constexpr, SLOPE: tl.constexpr, SYMMETRIC: tl.constexpr,
    SKIP_DIAGONAL: tl.constexpr, SCALES_WEIGHTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """One pass of ROWS rows i over a span of columns j, with s_ij = q_i·k_j − threshold:

        PRODUCT:  product_i = Σ link(s_ij) v_j
        SLOPE:    slope_i = Σ link'(s_ij) t_ij k_j,   t_ij = g_i·v_j, plus v_i·g_j if SYMMETRIC

    For a loss `v` is None, which means k. A skipped score counts as −∞. The pass is one of these:

        "sigmoid" and `sums`:    sum_i = Σ softplus(s_ij), with or without PRODUCT
        "exp" and `sums`:        peak_i = max s_ij,   sum_i = Σ exp(s_ij − peak_i)
        "exp" and PRODUCT:       link(s_ij) = own_factor_i exp(s_ij − own_peak_i), or the same with the other_
                                 factor and peak of j, or the sum of both

    `_list_skipped` in pairwise_launch.py describes the three lists of skipped pairs.

    The grid is (blocks of rows, blocks of output channels, spans). KEYS and VALUES are padded widths.

    The rows' own tiles stay in shared memory. Holding them in registers is faster on Hopper, but
    ptxas 12.8 then overwrites them inside the loop for some shapes, with no warning.
    """
    KEY_TILE: tl.constexpr = OUTPUT_CHANNELS if KEYS > OUTPUT_CHANNELS else KEYS
    VALUE_TILE: tl.constexpr = OUTPUT_CHANNELS if VALUES > OUTPUT_CHANNELS else VALUES
    top = tl.program_id(0) * ROWS
    key_left = tl.program_id(1) * KEY_TILE if KEYS > KEY_TILE else 0
    value_left = tl.program_id(1) * VALUE_TILE if VALUES > VALUE_TILE else 0
    first = tl.program_id(2) * span
    rows = top + tl.arange(0, ROWS)
    row_places = tl.program_id(2).to(tl.int64) * num_rows + rows  # in what has a number for each span and row
    # A softmax subtracts a row's peak from the same score made again, perhaps as a column. At a score of
    # 10,000, a difference in the last bit would change the weight by 0.1%.
    COMMUTES: tl.constexpr = LINK == "exp"

    if KEYS <= DEPTH:
        own_q_tile = _load(own_q, top, num_rows, 0, ROWS, KEYS, KEYS, PARTS, TMA)
    if SLOPE and VALUES <= DEPTH:
        own_g_tile = _load(own_g, top, num_rows, 0, ROWS, VALUES, VALUES, PARTS, TMA)
        if SYMMETRIC:
            own_v_tile = _load(own_v, top, num_rows, 0, ROWS, VALUES, VALUES, PARTS, TMA)
    if SCALED:
        score_unit = tl.load(q_unit) * tl.load(k_unit)
    product_sum = tl.zeros((ROWS, VALUE_TILE), tl.float32)
    slope_sum = tl.zeros((ROWS, KEY_TILE), tl.float32)
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)

    row_sums = tl.zeros((ROWS,), tl.float32)
    row_peaks = tl.full((ROWS,), -_LARGEST, tl.float32)
    if own_peaks is not None:
        row_peaks = tl.load(own_peaks + rows, rows < num_rows, 0.0)
        row_factors = tl.load(own_factors + rows, rows < num_rows, 0.0)
    if skipped_ids is not None:
        cursors = tl.load(first_skipped + row_places, rows < num_rows, 0)
        first_tile_ids = rows.to(tl.int64) * tl.cdiv(num_columns, COLUMNS)

    # In a product, columns past the end need no mask: their rows of k and v are zero.
    for start in range(first, tl.minimum(first + span, num_columns), COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        if SLOPE or KEYS <= DEPTH or (PRODUCT and v is None):
            k_tile = _load(k, start, num_columns, key_left, COLUMNS, KEY_TILE, KEYS, PARTS, TMA)
        if v is None:
            if PRODUCT:
                v_tile = k_tile
        elif PRODUCT or VALUES <= DEPTH:
            v_tile = _load(v, start, num_columns, value_left, COLUMNS, VALUE_TILE, VALUES, PARTS, TMA)

        if KEYS <= DEPTH:
            scores = _row_dots(own_q_tile, k_tile, zeros, PARTS, COMMUTES)
        else:
            scores = _wide_row_dots(
                own_q, top, num_rows, k, start, num_columns, zeros, DEPTH, KEYS, PARTS, TMA, COMMUTES
            )
        if SCALED:
            scores *= score_unit
        # An added shift would be folded into the dot as a tile of constants, which costs registers.
        scores -= threshold
        if v is None:
            scores = tl.where(columns[None, :] < num_columns, scores, float("-inf"))
        if SKIP_DIAGONAL:
            scores = tl.where(rows[:, None] == columns[None, :], float("-inf"), scores)
        if skipped_ids is not None:
            tile_ids = first_tile_ids + start // COLUMNS
            scores, cursors = _without_listed(scores, tile_ids, skipped_ids, skipped_bits, cursors)

        if LINK == "relu":
            weights = tl.maximum(scores, 0.0, propagate_nan=tl.PropagateNan.ALL)
        elif LINK == "exp" and PRODUCT:
            weights = zeros
            if own_peaks is not None:
                weights += _softmax_weights(scores, row_peaks[:, None], row_factors[:, None])
            if other_peaks is not None:
                column_peaks = tl.load(other_peaks + columns, columns < num_columns, 0.0)
                column_factors = tl.load(other_factors + columns, columns < num_columns, 0.0)
                weights += _softmax_weights(scores, column_peaks[None, :], column_factors[None, :])
        elif LINK == "exp":
            raised = tl.maximum(row_peaks, tl.minimum(tl.max(scores, axis=1), _LARGEST))
            terms = tl.exp(scores - raised[:, None])
            row_sums = row_sums * tl.exp(row_peaks - raised) + tl.sum(terms, axis=1)
            row_peaks = raised
        else:
            # This sigmoid keeps the relative accuracy of both tails, in its value and in its derivative.
            decay = tl.exp(-tl.abs(scores))
            upper = 1 / (1 + decay)
            weights = tl.where(scores >= 0, upper, decay * upper)
            if SCALED and v is not None:  # Padding must not set the scale of a row of tiny weights.
                weights = tl.where(tl.arange(0, COLUMNS)[None, :] < num_columns - start, weights, 0.0)
            if sums is not None:
                # Triton has no log1p. The second term gives back what 1 + decay has rounded away.
                tail = tl.log(1 + decay) + (decay - ((1 + decay) - 1)) * upper
                row_sums += tl.sum(tl.maximum(scores, 0.0) + tail, axis=1)

        if SLOPE and VALUES <= DEPTH:
            upstream = _row_dots(own_g_tile, v_tile, zeros, PARTS)
            if SYMMETRIC:
                g_tile = _load(g, start, num_columns, 0, COLUMNS, VALUES, VALUES, PARTS, TMA)
                upstream = _row_dots(own_v_tile, g_tile, upstream, PARTS)
        elif SLOPE:
            upstream = _wide_row_dots(
                own_g, top, num_rows, v, start, num_columns, zeros, DEPTH, VALUES, PARTS, TMA
            )
            if SYMMETRIC:
                upstream = _wide_row_dots(
                    own_v, top, num_rows, g, start, num_columns, upstream, DEPTH, VALUES, PARTS, TMA
                )

        # In this order the tensor cores form the product while the other units apply the derivative.
        if PRODUCT:
            product_sum = _accumulate(product_sum, weights, v_tile, PARTS, SCALES_WEIGHTS)
        if SLOPE:
            if LINK == "relu":
                upstream = tl.where(scores <= 0, 0.0, upstream)
            else:
                upstream *= decay * upper * upper
            slope_sum = _accumulate(slope_sum, upstream, k_tile, PARTS, SCALED)

    if PRODUCT:
        if SCALED:
            product_sum *= tl.load(v_unit)
        _store(product, product_sum, top, num_rows, value_left, value_width)
    if SLOPE:
        if SCALED:
            slope_sum = slope_sum * tl.load(g_unit) * tl.load(v_unit) * tl.load(k_unit)
        _store(slope, slope_sum, top, num_rows, key_left, key_width)
    if sums is not None:  # Each block of output channels has found the same sums, and the first stores them.
        tl.store(sums + row_places, row_sums, rows < tl.where(tl.program_id(1) == 0, num_rows, 0))
    if peaks is not None:
        tl.store(peaks + row_places, row_peaks, rows < num_rows)

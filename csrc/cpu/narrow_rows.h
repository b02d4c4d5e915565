// Rows of one or two numbers, as row sums and FAGCN's coefficients have. A loop over each row's edges would
// spend its time on wrong guesses of where the row ends, so these loops run over all the edges of a block.
#pragma once
#include "cpu/weighed_block.h"

namespace fastfagcn {
namespace {

inline bool has_narrow_rows(const Walk& walk) {
  return walk.width <= 2 && walk.heads == 1 &&
         (walk.dtype == Dtype::kFloat32 || walk.dtype == Dtype::kFloat64);
}

// The rows of a vector's worth of edges, with one vector for each channel.
template <int kWidth, class T>
FF_INLINE void pick_rows(const T* matrix, const int32_t* columns, Vec<T> (&channels)[kWidth]) {
  using V = Vec<T>;
  if constexpr (kWidth == 1) {
    channels[0] = pick<V>(matrix, columns);
  } else {
    struct Pair {
      T first, second;
    };
    const auto* pairs = reinterpret_cast<const Pair*>(matrix);
    const V low = pick<V>(pairs, columns), high = pick<V>(pairs, columns + kLanes<T> / 2);
    channels[0] = alternate_lanes<0>(low, high), channels[1] = alternate_lanes<1>(low, high);
  }
}

// The products of an `EdgeDot` that has no weights.
template <class T, int kWidth>
FF_NOINLINE void dot_narrow_block(const EdgeDot& call, WeighedBlock<T>& block) {
  const auto *left = static_cast<const T*>(call.left), *right = static_cast<const T*>(call.gathered);
  const int32_t *columns = block.columns, *ids = block.ids;
  T *const own[2] = {block.values, block.slopes}, *const out = static_cast<T*>(call.out);
  // Each edge gets its row's numbers. The next row overwrites the excess.
  for (int r = 0, last = block.num_rows; r < last; ++r) {
    Vec<T> row[kWidth];
    FF_UNROLLED(k, kWidth) row[k] = splat(left[int64_t{block.rows[r]} * kWidth + k]);
    int e = block.starts[r];
    const int end = block.starts[r + 1];
    do {
      FF_UNROLLED(k, kWidth)
        FF_UNROLLED(i, 2) store(own[k] + e + i * kLanes<T>, row[k]);
    } while ((e += 2 * kLanes<T>) < end);
  }
  const int count = block.num_edges;
  for (int e = 0; e < count; e += kLanes<T>) {
    Vec<T> other[kWidth], sums = {};
    pick_rows(right, columns + e, other);
    FF_UNROLLED(k, kWidth) sums += load(own[k] + e) * other[k];
    store(own[0] + e, sums);
  }
  for (int e = 0; e < count; ++e) out[ids[e]] = own[0][e];
}

// The plain gather of a block that has been weighed. A block of chunks has `partials` in place of the output.
template <class T, int kWidth>
FF_NOINLINE void sum_narrow_block(const Aggregate& call, WeighedBlock<T>& block, Vec<T>* partials) {
  using V = Vec<T>;
  constexpr int W = kLanes<T>;
  const T *gathered = static_cast<const T*>(call.gathered), *x0 = static_cast<const T*>(call.x0);
  const T *weights = block.values, survivor = T(survivor_scale(call.dropout));
  const T eps = call.eps_tensor ? *static_cast<const T*>(call.eps_tensor) : T(call.eps);
  const double* row_scale = call.row_scale;
  const int32_t* columns = block.columns;
  T *const products[2] = {block.slopes, block.bare_values}, *const out = static_cast<T*>(call.out);
  for (int e = 0, end = block.num_edges; e < end; e += W) {
    V channels[kWidth];
    pick_rows(gathered, columns + e, channels);
    FF_UNROLLED(k, kWidth) store(products[k] + e, load(weights + e) * channels[k]);
  }

  for (int first = 0; first < block.num_rows; first += W) {
    const int count = smaller(W, block.num_rows - first);
    V lanes[kWidth][W];
    for (int r = 0; r < W; ++r) {
      int e = block.starts[first + smaller(r, count)];
      const int end = block.starts[first + smaller(r + 1, count)];
      V sums[kWidth] = {};
      do {
        FF_UNROLLED(k, kWidth) sums[k] += lane_numbers<V>() < end - e ? load(products[k] + e) : V{};
      } while ((e += W) < end);
      FF_UNROLLED(k, kWidth) lanes[k][r] = sums[k];
    }
    T sums[kWidth][W];
    FF_UNROLLED(k, kWidth) store(sums[k], sum_each<T>(lanes[k]));
    for (int r = 0; r < count; ++r) {
      if (partials) {
        partials[2 * (first + r)] = V{sums[0][r], sums[kWidth - 1][r]};
        continue;
      }
      const int64_t row = block.rows[first + r];
      const T scale = row_scale ? survivor * T(row_scale[row]) : survivor;
      FF_UNROLLED(k, kWidth)
        out[row * kWidth + k] = scale * sums[k][r] + (x0 ? eps * x0[row * kWidth + k] : 0);
    }
  }
}

}  // namespace
}  // namespace fastfagcn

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

// The products of an `EdgeDot` that has no weights.
template <class T, int kWidth>
FF_NOINLINE void dot_narrow_block(const EdgeDot& call, WeighedBlock<T>& block) {
  const auto *left = static_cast<const T*>(call.left), *right = static_cast<const T*>(call.gathered);
  const int32_t *columns = block.columns, *ids = block.ids;
  T *const own[2] = {block.values, block.slopes}, *const out = static_cast<T*>(call.out);
  // Each edge gets its row's numbers. The next row overwrites the excess.
  for (int r = 0, last = block.num_rows; r < last; ++r) {
    const T* row = left + int64_t{block.rows[r]} * kWidth;
    int e = block.starts[r];
    const int end = block.starts[r + 1];
    do {
      FF_UNROLLED(k, kWidth)
        FF_UNROLLED(i, 2) store(own[k] + e + i * kLanes<T>, splat(row[k]));
    } while ((e += 2 * kLanes<T>) < end);
  }
  for (int e = 0, end = block.num_edges; e < end; ++e) {
    T sum = 0;
    FF_UNROLLED(k, kWidth) sum += own[k][e] * right[int64_t{columns[e]} * kWidth + k];
    out[ids[e]] = sum;
  }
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
  for (int e = 0, end = block.num_edges; e < end; ++e)
    FF_UNROLLED(k, kWidth) products[k][e] = weights[e] * gathered[int64_t{columns[e]} * kWidth + k];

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

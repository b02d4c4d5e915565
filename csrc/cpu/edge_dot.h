// One dot product for each edge.
#pragma once
#include "cpu/block.h"

namespace fastfagcn {
namespace {

template <class T>
void dot_block(const EdgeDot& call, const Block<Acc<T>>& block, const Prefetcher prefetcher) {
  using A = Acc<T>;
  const RowShape<T> shape(call.width);
  const auto* gathered = static_cast<const T*>(call.gathered);
  const T* gathered_end = gathered + int64_t{call.adjacency.columns} * shape.width;
  const auto* row_terms = static_cast<const NodeTerm<A>*>(call.row_terms);
  const A survivor = A(survivor_scale(call.dropout));
  A* out = static_cast<A*>(call.out);
  for (int r = 0, e = 0; r < block.num_rows; ++r) {
    const T* left = static_cast<const T*>(call.left) + int64_t{block.rows[r]} * shape.width;
    const Vec<T> left_tail = shape.tail.load(left + shape.body);
    const A scale = survivor * (row_terms ? row_terms[block.rows[r]].scale : A{1});
    for (; e < block.ends[r]; ++e) {
      prefetcher.fetch(block.columns[e + prefetcher.distance]);
      const T* right = gathered + int64_t{block.columns[e]} * shape.width;
      Vec<T> products = left_tail * shape.tail.load(right + shape.body, gathered_end);
      for (int f = 0; f < shape.body; f += kLanes<T>) products += load(left + f) * load(right + f);
      out[block.ids[e]] = scale * block.values[e] * sum_lanes(products);
    }
  }
}

// Rows of one or two numbers, as row sums and FAGCN's coefficients have, are quicker without vectors.
template <class T, int kWidth>
void dot_narrow_block(const EdgeDot& call, const Block<T>& block) {
  const auto *left = static_cast<const T*>(call.left), *right = static_cast<const T*>(call.gathered);
  const int32_t *columns = block.columns, *ids = block.ids;
  T* out = static_cast<T*>(call.out);
  for (int r = 0, e = 0; r < block.num_rows; ++r) {
    T own[kWidth];
    FF_UNROLLED(k, kWidth) own[k] = left[int64_t{block.rows[r]} * kWidth + k];
    for (const int end = block.ends[r]; e < end; ++e) {
      T sum = 0;
      FF_UNROLLED(k, kWidth) sum += own[k] * right[int64_t{columns[e]} * kWidth + k];
      out[ids[e]] = sum;
    }
  }
}

template <class T>
void edge_dot(const EdgeDot& call, Allocator& allocator) {
  const int threads = threads_for(call);
  Arena arena;
  const size_t blocks = arena.reserve(threads * Block<Acc<T>>::bytes(call.adjacency));
  const size_t ranges = arena.reserve(SharedItems::bytes(threads));
  char* const memory = allocator.allocate(arena.bytes);
  const SharedItems items(call.adjacency, threads, memory + ranges);
  const Prefetcher prefetcher(call, call.width * int64_t{sizeof(T)}, 0);
#pragma omp parallel num_threads(threads)
  {
    Block<Acc<T>> block(call.adjacency, memory + blocks);
    items.each([&](int64_t first, int64_t last, bool) {
      while (first < last) {
        first = block.collect(call, first, last, true);
        if constexpr (sizeof(T) == sizeof(Acc<T>))
          if (call.width <= 2 && !call.row_terms && !call.seed) {
            call.width == 1 ? dot_narrow_block<T, 1>(call, block) : dot_narrow_block<T, 2>(call, block);
            continue;
          }
        prefetcher.start(block.columns, block.num_edges);
        block.weigh(call, call.row_terms != nullptr);
        dot_block<T>(call, block, prefetcher);
      }
    });
  }
}

}  // namespace
}  // namespace fastfagcn

// One dot product for each edge.
#pragma once
#include "cpu/block.h"
#include "cpu/threads.h"
#include "cpu/tile.h"

namespace fastfagcn {
namespace {

constexpr int kDottedEdges = 128;  // at a time

// Adds one tile's share to the lanes whose sums are the products of edges `first` to `last`, of which the
// first lies in row `r` of the block. Returns the row of the last.
template <class T, class AnyTile>
FF_NOINLINE int dot_edges(const AnyTile tile, const EdgeDot& call, const Block<Acc<T>>& block, int r,
                          int first, int last, int ahead, Vec<T>* lanes) {
  constexpr int K = AnyTile::K;
  const T *left = tile.within(call.left), *gathered = tile.within(call.gathered);
  const T* gathered_end = static_cast<const T*>(call.gathered) + tile.offset(call.adjacency.columns);
  const auto* terms = static_cast<const NodeTerm<Acc<T>>*>(call.row_terms);
  const int32_t* columns = block.columns;
  for (int e = first;; ++r) {
    const Acc<T> scale = terms ? terms[block.rows[r]].scale : 1;
    if (ahead) tile.fetch(left, tile.offset(block.rows[r + kRowsAhead]));
    Vec<T> own[K];
    FF_UNROLLED(k, K) own[k] = scale * tile.get(left + tile.offset(block.rows[r]), k);
    for (const int end = smaller(block.starts[r + 1], last); e < end; ++e) {
      if (ahead) tile.fetch(gathered, tile.offset(columns[e + ahead]));
      const T* right = gathered + tile.offset(columns[e]);
      const Vec<T> sum =
          tile.dot(lanes_of(own), [&](int k) FF_INLINED { return tile.get(right, k, gathered_end); });
      lanes[e - first] = tile.slot() ? lanes[e - first] + sum : sum;
    }
    if (e == last) return r;
  }
}

template <class T>
void dot_block(const EdgeDot& call, Block<Acc<T>>& block, Vec<T>* lanes) {
  using A = Acc<T>;
  const int64_t row_bytes = call.width * int64_t{sizeof(T)};
  const int ahead = edges_ahead(call, row_bytes);
  const A survivor = A(survivor_scale(call.dropout));
  A* out = static_cast<A*>(call.out);
  block.fetch_first_rows(ahead, row_bytes);
  for (int first = 0, row = 0; first < block.num_edges; first += kDottedEdges) {
    const int count = smaller(kDottedEdges, block.num_edges - first), first_row = row;
    block.weigh(first + count);
    each_tile<T>(call.width, [&](auto tile) {
      row = dot_edges<T>(tile, call, block, first_row, first, first + count, ahead, lanes);
    });
    A products[kDottedEdges];
    for (int e = 0; e < count; e += kLanes<T>)
      store(products + e, survivor * load(block.values + first + e) * sum_each<A>(lanes + e));
    const int32_t* ids = block.ids + first;
    for (int e = 0; e < count; ++e) out[ids[e]] = products[e];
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
    for (const int end = block.starts[r + 1]; e < end; ++e) {
      T sum = 0;
      FF_UNROLLED(k, kWidth) sum += own[k] * right[int64_t{columns[e]} * kWidth + k];
      out[ids[e]] = sum;
    }
  }
}

template <class T>
void edge_dot(const EdgeDot& call, Allocator& allocator) {
  const int threads = threads_for(call);
  const size_t block_bytes = Block<Acc<T>>::bytes(call.adjacency);
  Arena arena;
  const size_t blocks = arena.reserve(threads * block_bytes);
  const size_t ranges = arena.reserve(SharedItems::bytes(threads));
  char* const memory = allocator.allocate(arena.bytes);
  const SharedItems items(call.adjacency, threads, memory + ranges);
#pragma omp parallel num_threads(threads)
  {
    Block<Acc<T>> block(call, call.row_terms, true, memory + blocks + omp_get_thread_num() * block_bytes);
    Vec<T> lanes[kDottedEdges] = {};
    const auto dot_items = [&](int64_t first, int64_t last) {
      while (first < last) {
        first = block.take(first, last);
        if constexpr (sizeof(T) == sizeof(Acc<T>))
          if (call.width <= 2 && !call.row_terms && !call.seed) {
            call.width == 1 ? dot_narrow_block<T, 1>(call, block) : dot_narrow_block<T, 2>(call, block);
            continue;
          }
        dot_block<T>(call, block, lanes);
      }
    };
    items.each_run_of_chunks(dot_items);
    items.each_part([&](int64_t first, int64_t last, int64_t) { dot_items(first, last); });
  }
}

}  // namespace
}  // namespace fastfagcn

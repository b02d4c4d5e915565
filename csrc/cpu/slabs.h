// A plain gather of wide rows, where each row is gathered many times but the matrix outgrows a core's cache.
// A thread copies a slab of channels into memory of its own, where most of it stays in the cache, and gathers
// from there. Read in place, a slab would fall into too few of the cache's sets. No bit of the result
// changes.
#pragma once
#include "cpu/node_passes.h"
#include "cpu/plain_sums.h"

namespace fastfagcn {
namespace {

// Into how many shares of rows each slab is cut, so that all threads get the same number of shares.
inline int shares_of_a_slab(const Aggregate& call, int threads) {
  int shares = 1;
  while (call.width / kSlabChannels * shares % threads) ++shares;
  return shares;
}

inline bool gains_from_slabs(const Aggregate& call, int threads) {
  const int64_t columns = call.adjacency.columns, slab_bytes = columns * kSlabChannels * sizeof(float);
  // A row of two or three slabs is gathered whole as fast as its slabs are, so copying them would only cost.
  return call.batch == 1 && call.width % kSlabChannels == 0 && call.width >= 4 * kSlabChannels &&
         sums_lists(call) && slab_bytes <= 2 * call.core_cache_bytes &&
         slab_bytes * (call.width / kSlabChannels) > 2 * call.core_cache_bytes &&
         call.adjacency.edges >= 24 * columns * shares_of_a_slab(call, threads);
}

// The first row of a share. Shares have about the same number of edges.
inline int64_t first_row_of(const Adjacency& adjacency, int share, int shares) {
  if (share == shares) return adjacency.rows;
  int64_t low = 0;
  for (int64_t high = adjacency.rows; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (adjacency.offsets[middle] < int64_t{adjacency.edges} * share / shares) low = middle + 1;
    else high = middle;
  }
  return low;
}

template <class T>
void sum_slabs(const Aggregate& call, int threads, Allocator& allocator) {
  constexpr int K = kSlabChannels / kLanes<T>;
  const Adjacency& adjacency = call.adjacency;
  const int64_t columns = adjacency.columns, width = call.width, size = columns * kSlabChannels;
  const int slabs = int(width / kSlabChannels), shares = shares_of_a_slab(call, threads);
  T* const memory = reinterpret_cast<T*>(allocator.allocate(threads * size * sizeof(T)));
#pragma omp parallel num_threads(threads)
  {
    if (fills_terms(call)) fill_node_terms<T>(call);
    T* const slab = memory + omp_get_thread_num() * size;
#pragma omp for schedule(dynamic) nowait
    for (int task = 0; task < slabs * shares; ++task) {
      const int share = task % shares;
      const Tile<T, K, RowFit::kLines, 1, (K > kTileVectors)> tile({call.width},
                                                                   task / shares * kSlabChannels);
      const T* from = tile.within(call.gathered);
      for (int64_t row = 0; row < columns; ++row) {
        tile.fetch(from, (row + 16) * width);
        FF_UNROLLED(k, K) store(slab + row * kSlabChannels + k * kLanes<T>, tile.get(from + row * width, k));
      }
      PlainRows<T> rows = listed_rows<T>(call, first_row_of(adjacency, share, shares),
                                         first_row_of(adjacency, share + 1, shares), 16, true);
      rows.slab = slab;
      sum_plain_kind<T, 1>(tile, call, rows, call.streamed && uintptr_t(call.out) % 64 == 0);
    }
    finish_streaming();
  }
}

}  // namespace
}  // namespace fastfagcn

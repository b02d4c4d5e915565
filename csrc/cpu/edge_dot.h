// One dot product for each edge.
#pragma once
#include "cpu/narrow_rows.h"
#include "cpu/slices.h"
#include "cpu/threads.h"
#include "cpu/tile.h"
#include "cpu/weighed_block.h"

namespace fastfagcn {
namespace {

constexpr int kDots = 128;  // at a time

// Adds one tile's share to the lanes whose sums are the products of edges `first` to `last`, of which the
// first lies in row `r` of the block. Returns the row of the last.
template <class T, class AnyTile>
FF_NOINLINE int dot_edges(const AnyTile tile, const EdgeDot& call, const Block& block, int r, int first,
                          int last, int ahead, Vec<T>* lanes) {
  constexpr int K = AnyTile::K, kHeads = AnyTile::kHeads;
  const T *left = tile.within(call.left), *gathered = tile.within(call.gathered);
  const T* gathered_end = static_cast<const T*>(call.gathered) + tile.offset(call.adjacency.columns);
  const auto* terms = static_cast<const NodeTerm<Acc<T>>*>(call.row_terms);
  const int32_t *columns = block.columns, *ids = block.ids;
  const int64_t result_bytes = call.of_slopes ? call.heads * sizeof(Acc<T>) : 0;
  const void* results = call.out;
  for (int e = first;; ++r) {
    const Acc<T> scale = terms ? terms[int64_t{block.rows[r]} * call.heads].scale : 1;
    if (ahead) tile.fetch(left, tile.offset(block.rows[r + kRowsAhead]));
    Vec<T> own[K];
    FF_UNROLLED(k, K) own[k] = scale * tile.get(left + tile.offset(block.rows[r]), k);
    for (const int end = smaller(block.starts[r + 1], last); e < end; ++e) {
      if (ahead) tile.fetch(gathered, tile.offset(columns[e + ahead]));
      const T* right = gathered + tile.offset(columns[e]);
      if (result_bytes) claim(results, ids[e] * result_bytes, 1);
      FF_UNROLLED(head, kHeads) {
        const Vec<T> sum =
            tile.dot(lanes_of(own), [&](int k) FF_INLINED { return tile.get(right, k, gathered_end); }, head);
        Vec<T>& total = lanes[(e - first) * kHeads + head];
        total = tile.slot() ? total + sum : sum;
      }
    }
    if (e == last) return r;
  }
}

// The results for the edges of some of a block's rows. With `adds`, an earlier slice has written them
// already.
template <class T>
FF_NOINLINE void dot_rows(const EdgeDot& call, WeighedBlock<Acc<T>>& block, int row, int end_row, int ahead,
                          bool adds) {
  using A = Acc<T>;
  const int tile_heads = heads_in_a_tile<T>(call), at_once = kDots / tile_heads, end = block.starts[end_row];
  const int64_t heads = call.heads;
  const A survivor = A(survivor_scale(call.dropout));
  A* const out = static_cast<A*>(call.out);
  Vec<T> lanes[kDots];
  A dots[kDots];
  for (int first = block.starts[row]; first < end; first += at_once) {
    const int count = smaller(at_once, end - first), first_row = row;
    const int32_t* ids = block.ids + first;
    block.weigh(first + count);
    for (int dot = count * tile_heads; dot % kLanes<T>; ++dot) lanes[dot] = Vec<T>{};
    for (int head = 0; head < heads; head += tile_heads) {
      each_tile_of_heads<T>(call, head, [&](auto tile) {
        row = dot_edges<T>(tile, call, block, first_row, first, first + count, ahead, lanes);
      });
      for (int dot = 0; dot < count * tile_heads; dot += kLanes<T>)
        store(dots + dot, survivor * sum_each<A>(lanes + dot));
      const auto each_dot = [&](auto body) FF_INLINED {
        for (int64_t in_tile = 0; in_tile < tile_heads; ++in_tile)
          for (int64_t e = 0, own = head + in_tile; e < count; ++e)
            body(dots[e * tile_heads + in_tile], (first + e) * heads + own, ids[e], own);
      };
      const A *values = block.values, *slopes = block.slopes, *bare_slopes = block.bare_slopes;
      const bool is_softmax = call.softmax_terms;
      if (call.of_slopes)
        each_dot([&](A dot, int64_t slot, int64_t id, int64_t own) {
          out[id * heads + own] = slopes[slot] * dot - (is_softmax ? bare_slopes[slot] : 0);
        });
      else if (adds || heads > 1)
        each_dot([&](A dot, int64_t slot, int64_t id, int64_t own) {
          out[id] = (adds || own ? out[id] : 0) + values[slot] * dot;
        });
      else
        for (int e = 0; e < count; ++e) out[ids[e]] = values[first + e] * dots[e];
    }
  }
}

template <class T>
void edge_dot(const EdgeDot& call, Allocator& allocator) {
  const int threads = threads_for(call);
  const size_t block_bytes = WeighedBlock<Acc<T>>::bytes(call);
  Arena arena;
  const size_t blocks = arena.reserve(threads * block_bytes);
  const size_t ranges = arena.reserve(SharedItems::bytes(threads));
  char* const memory = allocator.allocate(arena.bytes);
  const SharedItems items(call.adjacency, threads, part_rows(call.adjacency), memory + ranges);
  const auto work = [&]() FF_NOINLINE {
    EdgeDot slice = call;
    WeighedBlock<Acc<T>> block(slice, true, memory + blocks + omp_get_thread_num() * block_bytes);
    const int ahead = edges_ahead(call, row_bytes<T>(call));
    const bool is_narrow = has_narrow_rows(call) && call.batch == 1 && !call.row_terms && !call.seed;
    // One thread takes all the slices of an edge, so that they are added in order.
    const auto dot_items = [&](int64_t start, int64_t last) {
      for (int index = 0; index < call.batch; ++index) {
        slice = slice_of<T>(call, index);
        for (int64_t first = start; first < last;) {
          first = block.take(first, last);
          if constexpr (sizeof(T) == sizeof(Acc<T>))
            if (is_narrow) {
              call.width == 1 ? dot_narrow_block<T, 1>(call, block) : dot_narrow_block<T, 2>(call, block);
              continue;
            }
          block.fetch_first_rows(ahead, row_bytes<T>(call));
          dot_rows<T>(slice, block, 0, block.num_rows, ahead, index > 0);
        }
      }
    };
    items.each_run_of_chunks(dot_items);
    items.each_part([&](int64_t first, int64_t last, int64_t) { dot_items(first, last); });
  };
  if (runs_alone(threads)) return work();
#pragma omp parallel num_threads(threads)
  work();
}

}  // namespace
}  // namespace fastfagcn

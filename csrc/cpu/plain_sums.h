// The loop over the rows of a gather that has no gate. Where rows are short, most of its time goes to wrong
// guesses of where a row ends, and to the instructions between such a guess and the next row's first load. So
// this loop settles all that it can at compile time.
#pragma once
#include "cpu/narrow_rows.h"
#include "cpu/tile.h"

namespace fastfagcn {
namespace {

// Where the edges lie, and what they weigh. The first three read the graph's own lists.
enum class PlainKind { kUnweighted, kListed, kLookedUp, kBlock };

constexpr int kSlabChannels = 64;  // see slabs.h

// Rows whose edges follow one another.
template <class A>
struct PlainRows {
  PlainKind kind;
  int64_t first, last;
  const int32_t* starts;          // of each row's edges, and then their end
  const int32_t *columns, *soon;  // of each edge, and of a later one whose row is asked for in its turn
  const A* weights = nullptr;  // of each edge, or for looking up: `weights[weight_ids[edge] * weight_step]`
  const int32_t* weight_ids = nullptr;
  int weight_step = 1;
  const Item* hub = nullptr;  // in the lists, the first hub from `first` on; if null, hubs are passed over
  const int32_t* rows = nullptr;  // in a block, the number of each row
  Vec<A>* partials = nullptr;     // in a block of chunks, what takes the place of the output
  const void* slab = nullptr;     // a copy of the tile's channels alone, which is gathered in their place
};

// Rounds the products at once. Otherwise the compiler may fuse them with a later addition in one loop and not
// in another, and a hub's last bit would depend on which loop finished it.
template <int K, class V, class A>
FF_INLINE void scale_and_round(V* sums, A scale) {
  FF_UNROLLED(k, K) {
    // Work on a copy. Given the array's element itself, GCC would keep the array in memory, and clear it with
    // a string instruction that waits for all streamed writes.
    V product = sums[k] * scale;
    keep_in_register(product);
    sums[k] = product;
  }
}

// With `kWays` = 2, two accumulators take turns, since one alone would wait for its own last addition.
template <class T, PlainKind kKind, int kWays, class AnyTile>
FF_NOINLINE void sum_plain_tile(const AnyTile tile, const Aggregate& call, const PlainRows<Acc<T>>& given,
                                bool streamed) {
  using A = Acc<T>;
  using V = Vec<T>;
  constexpr int K = AnyTile::K;
  // A narrow row is summed so soon that asking for each of its lines costs more than waiting for some, unless
  // they come from far beyond the core's cache.
  constexpr int kFetchStep = AnyTile::kChannels * sizeof(T) <= 256 ? 128 : 64;
  // Copies, so that the compiler need not fear that a store to the output changes them.
  const T* gathered = given.slab ? static_cast<const T*>(given.slab) : tile.within(call.gathered);
  const T* x0 = tile.within(call.x0);
  const T* gathered_end = static_cast<const T*>(call.gathered) + tile.offset(call.adjacency.columns);
  T* out = tile.within(call.out);
  const double* row_scale = call.row_scale;
  const A eps = call.eps_tensor ? *static_cast<const A*>(call.eps_tensor) : A(call.eps);
  const A survivor = A(survivor_scale(call.dropout)), *weights = given.weights;
  const int32_t *columns = given.columns, *soon = given.soon, *rows = given.rows,
                *weight_ids = given.weight_ids;
  const int64_t row_bytes = (given.slab ? kSlabChannels : tile.offset(1)) * sizeof(T);
  const int64_t longest = call.adjacency.longest, weight_step = given.weight_step;
  const bool is_far = call.adjacency.columns * row_bytes > 16 * call.core_cache_bytes;
  // Long, narrow rows gather a small matrix so often that it is in the cache without being asked for.
  const bool fetches = kWays == 1 || 2 * call.adjacency.columns * row_bytes > 3 * call.core_cache_bytes;
  const bool is_bare = kKind != PlainKind::kBlock && !row_scale && !x0;
  const Item* hub = given.hub;
  streamed &= AnyTile::kChannels * sizeof(T) > 128;  // Narrower rows gain less than the branch costs.

  const auto sum_edges = [&](int64_t e, int64_t end, int shift, V* sums) FF_INLINED {
    const char* matrix = reinterpret_cast<const char*>(gathered + shift);
    const auto add = [&](int64_t edge, V* to) FF_INLINED {
      if (fetches) {
        const T* later = reinterpret_cast<const T*>(matrix + soon[edge] * row_bytes);
        if (AnyTile::kRepeats && is_far) tile.fetch(later, 0);
        else tile.template fetch<Keep::kLong, kFetchStep>(later, 0);
      }
      const T* row = reinterpret_cast<const T*>(matrix + columns[edge] * row_bytes);
      A weight = 1;
      if constexpr (kKind == PlainKind::kLookedUp) weight = weights[weight_ids[edge] * weight_step];
      else if constexpr (kKind != PlainKind::kUnweighted) weight = weights[edge];
      FF_UNROLLED(k, K) to[k] += weight * tile.get(row, k, gathered_end);
    };
    if constexpr (kWays == 2) {
      V odd_sums[K] = {};
      for (; e + 1 < end; e += 2) add(e, sums), add(e + 1, odd_sums);
      FF_UNROLLED(k, K) sums[k] += odd_sums[k];
      if (e < end) add(e, sums);
    } else {
      for (; e < end; ++e) add(e, sums);
    }
  };

  const auto finish = [&](int64_t row, int shift, V* sums) FF_INLINED {
    const int64_t at = tile.offset(row) + shift;
    if (!is_bare) {
      scale_and_round<K>(sums, row_scale ? survivor * A(row_scale[row]) : survivor);
      if (x0)
        FF_UNROLLED(k, K) sums[k] += eps * tile.get(x0 + at, k);
    }
    tile.put(out + at, sums, streamed);
  };

  // The same chunks, added in the same order, as when threads share them.
  const auto sum_hub = [&](const Item& chunks) FF_INLINED {
    for (int shift = 0; shift < tile.channels(); shift += AnyTile::kChannels) {
      V total[K] = {};
      for (int chunk = chunks.begin; chunk < chunks.end; ++chunk) {
        V sums[K] = {};
        sum_edges(call.adjacency.items[chunk].begin, call.adjacency.items[chunk].end, shift, sums);
        FF_UNROLLED(k, K) total[k] += sums[k];
      }
      finish(chunks.row, shift, total);
    }
  };

  const int32_t* starts = given.starts;
  for (int64_t r = given.first, last = given.last, begin = starts[r], end; r < last; ++r, begin = end) {
    end = starts[r + 1];
    if (kKind != PlainKind::kBlock && __builtin_expect(end - begin > longest, false)) {
      if (hub) sum_hub(*hub++);
      continue;
    }
    for (int shift = 0; shift < tile.channels(); shift += AnyTile::kChannels) {
      V sums[K] = {};
      sum_edges(begin, end, shift, sums);
      if (kKind == PlainKind::kBlock && __builtin_expect(given.partials != nullptr, false))
        FF_UNROLLED(k, K)
          given.partials[r * 2 * vectors_in<T>(call.width) + tile.slot() + shift / kLanes<T> + k] = sums[k];
      else finish(kKind == PlainKind::kBlock ? rows[r] : r, shift, sums);
    }
  }
}

template <class T, int kWays, class AnyTile>
FF_INLINE void sum_plain_kind(AnyTile tile, const Aggregate& call, const PlainRows<Acc<T>>& rows,
                              bool streamed) {
  switch (rows.kind) {
    case PlainKind::kUnweighted:
      return sum_plain_tile<T, PlainKind::kUnweighted, kWays>(tile, call, rows, streamed);
    case PlainKind::kListed:
      return sum_plain_tile<T, PlainKind::kListed, kWays>(tile, call, rows, streamed);
    case PlainKind::kLookedUp:
      return sum_plain_tile<T, PlainKind::kLookedUp, kWays>(tile, call, rows, streamed);
    case PlainKind::kBlock:
      return sum_plain_tile<T, PlainKind::kBlock, kWays>(tile, call, rows, streamed);
  }
}

template <class T>
void sum_plain_rows(const Aggregate& call, const PlainRows<Acc<T>>& rows, bool streamed) {
  // Taking turns costs each row a branch, which pays only if most rows are long. The whole graph decides, so
  // that the order of a row's additions does not depend on the rows that it is visited with.
  const bool has_long_rows = call.adjacency.edges / 24 >= call.adjacency.rows;
  each_repeated_tile<T, 1>({call.width}, [&](auto tile) {
    if constexpr (decltype(tile)::K * kVectorBytes <= 64 && !decltype(tile)::kRepeats)
      if (has_long_rows) return sum_plain_kind<T, 2>(tile, call, rows, streamed);
    sum_plain_kind<T, 1>(tile, call, rows, streamed);
  });
}

// A block is needed to drop or reorder edges, to multiply a column's scale and a weight, and for narrow rows.
inline PlainKind plain_kind(const Aggregate& call) {
  if (call.seed || call.adjacency.ordered || (call.column_terms && call.weights)) return PlainKind::kBlock;
  if (has_narrow_rows(call)) return PlainKind::kBlock;
  if (call.weights) return call.weights_are_listed ? PlainKind::kListed : PlainKind::kLookedUp;
  return call.column_terms ? PlainKind::kLookedUp : PlainKind::kUnweighted;
}

inline bool sums_lists(const Aggregate& call) {
  return call.gate_kind == GateKind::kNone && plain_kind(call) != PlainKind::kBlock;
}

// Whether each hub is summed in its turn among the other rows. That spares the partial sums and keeps the
// lists in one stream, but no part of `step` rows may then be much of one thread's work.
inline bool sums_hubs_in_turn(const Aggregate& call, int threads, int64_t step) {
  if (!sums_lists(call)) return false;
  const Adjacency& adjacency = call.adjacency;
  const int64_t rows = adjacency.rows, most_edges = adjacency.edges / (8 * threads);
  for (int64_t row = 0; row < rows && adjacency.num_hubs && threads > 1; row += step)
    if (adjacency.offsets[smaller(row + step, rows)] - adjacency.offsets[row] > most_edges) return false;
  return true;
}

// The rows from `first` up to `last`, as they lie in the lists.
template <class A>
PlainRows<A> listed_rows(const Aggregate& call, int64_t first, int64_t last, int ahead, bool with_hubs) {
  const Adjacency& adjacency = call.adjacency;
  const bool has_more = adjacency.offsets[last] + ahead <= adjacency.edges;
  int low = 0;
  for (int high = with_hubs ? adjacency.num_hubs : 0; low < high;) {
    const int middle = (low + high) / 2;
    if (adjacency.hubs[middle].row < first) low = middle + 1;
    else high = middle;
  }
  PlainRows<A> rows = {plain_kind(call),
                       first,
                       last,
                       adjacency.offsets,
                       adjacency.neighbors,
                       adjacency.neighbors + (has_more ? ahead : 0)};
  rows.hub = with_hubs ? adjacency.hubs + low : nullptr;
  if (call.column_terms)  // Each node's scale follows its score.
    rows.weights = static_cast<const A*>(call.column_terms) + 1, rows.weight_ids = adjacency.neighbors,
    rows.weight_step = 2;
  else rows.weights = static_cast<const A*>(call.weights), rows.weight_ids = adjacency.edge_ids;
  return rows;
}

}  // namespace
}  // namespace fastfagcn

// A block of rows whose edges are laid out flat, so that their gates are computed in whole vectors
// however short the rows are.
#pragma once
#include <omp.h>

#include "cpu/simd.h"

namespace fastfagcn {
namespace {

constexpr int kBlockRows = 128;
constexpr int kBlockEdges = 2048;  // a block takes no further row once it has this many
constexpr int kEdgeLanes = kLanes<float>;
constexpr int kLookAhead = 64;  // entries of `columns` past the last edge that prefetching may read

template <class A>
struct Block {
  int num_rows, num_edges;
  int32_t rows[kBlockRows];
  int32_t ends[kBlockRows];  // a row's edges start where those of the row before end
  int32_t *columns, *ids;
  A *values, *slopes;  // w t and w (1 - t^2), without the row's own scale
  NodeTerm<A>* terms;

  static size_t capacity(const Adjacency& adjacency) {
    return size_t(ceil_div(int64_t{adjacency.longest} + kBlockEdges + kLookAhead, 64) + 1) * 64;
  }
  static size_t bytes(const Adjacency& adjacency) { return capacity(adjacency) * (8 + 4 * sizeof(A)); }

  // `memory` holds `bytes(adjacency)` for each thread.
  Block(const Adjacency& adjacency, char* memory) {
    const size_t size = capacity(adjacency);
    terms = reinterpret_cast<NodeTerm<A>*>(memory + omp_get_thread_num() * bytes(adjacency));
    values = reinterpret_cast<A*>(terms + size);
    slopes = values + size;
    columns = reinterpret_cast<int32_t*>(slopes + size);
    ids = columns + size;
  }

  // Takes items from `first` on, without their dropped edges, and returns the first one not taken.
  // `values` holds each edge's row score afterwards.
  template <bool kDropout>
  int64_t collect(const Walk& walk, int64_t first, int64_t last, bool needs_ids) {
    const Adjacency adjacency = walk.adjacency;
    const auto* row_terms = static_cast<const NodeTerm<A>*>(walk.row_terms);
    const Dropout dropout(walk.seed, walk.dropout);
    int32_t *const to_columns = columns, *const to_ids = ids;
    A* const scores = values;
    int count = 0, taken = 0;
    for (; first < last && taken < kBlockRows && count < kBlockEdges; ++first) {
      if (adjacency.ordered && first + 8 < last) {
        const Item soon = adjacency.items[first + 8];
        __builtin_prefetch(adjacency.neighbors + soon.begin);
        if (kDropout) __builtin_prefetch(adjacency.edge_ids + soon.begin);
        if (row_terms) __builtin_prefetch(row_terms + soon.row);
      }
      const Item item = item_at(adjacency, first);
      if (item.row < 0) continue;
      const Vec<A> score = splat(row_terms ? row_terms[item.row].score : A{0});
      // Whole vectors are copied, and the excess overwritten, so that short rows cost no branch.
      for (int64_t edge = item.begin; edge < item.end; edge += kEdgeLanes) {
        const int present = int(smaller<int64_t>(item.end - edge, kEdgeLanes));
        const bool whole = edge + kEdgeLanes <= adjacency.edges;
        Words neighbors = read_words(adjacency.neighbors + edge, whole, present), edge_ids = {};
        if (kDropout || needs_ids) edge_ids = read_words(adjacency.edge_ids + edge, whole, present);
        for (int lane = 0; lane < kEdgeLanes; lane += kLanes<A>) write(scores + count + lane, score);
        const int kept = kDropout ? compact(dropout, present, neighbors, edge_ids) : present;
        write(to_columns + count, neighbors);
        if (needs_ids) write(to_ids + count, edge_ids);
        count += kept;
      }
      rows[taken] = item.row;
      ends[taken++] = count;
    }
    num_rows = taken;
    num_edges = count;
    // Whole vectors and prefetches read a little past the last edge.
    __builtin_memset(to_columns + count, 0, kLookAhead * sizeof(int32_t));
    __builtin_memset(terms + count, 0, kLanes<A> * sizeof(NodeTerm<A>));
    write(scores + count, Vec<A>{});
    return first;
  }

  int64_t collect(const Walk& walk, int64_t first, int64_t last, bool needs_ids) {
    return walk.seed ? collect<true>(walk, first, last, needs_ids)
                     : collect<false>(walk, first, last, needs_ids);
  }

  // Turns the collected edges into `values` and `slopes`.
  void weigh(const Walk& walk, bool gated) {
    const auto* column_terms = static_cast<const NodeTerm<A>*>(walk.column_terms);
    const auto* weights = static_cast<const A*>(walk.weights);
    const int count = num_edges;
    const int32_t* const from = columns;
    A *const to_values = values, *const to_slopes = slopes;
    NodeTerm<A>* const fetched = terms;
    if (!gated) {
      for (int e = 0; e < count; ++e) to_values[e] = column_terms ? column_terms[from[e]].scale : A{1};
      if (weights)
        for (int e = 0; e < count; ++e) to_values[e] *= weights[ids[e]];
      return;
    }
#pragma GCC unroll 4
    for (int e = 0; e < count; ++e) __builtin_memcpy(fetched + e, column_terms + from[e], sizeof *fetched);
    if (weights)
      for (int e = 0; e < count; ++e) fetched[e].scale *= weights[ids[e]];
    for (int e = 0; e < count; e += kLanes<A>) {
      const Vec<A> low = read<Vec<A>>(fetched + e), high = read<Vec<A>>(fetched + e + kLanes<A> / 2);
      const Vec<A> t = tanh_lanes(load(to_values + e) + alternate_lanes<0>(low, high));
      const Vec<A> weight = alternate_lanes<1>(low, high);
      store(to_values + e, weight * t);
      store(to_slopes + e, weight * (1 - t * t));
    }
  }

 private:
  static FF_INLINE Words read_words(const int32_t* from, bool whole, int present) {
    if (__builtin_expect(whole, true)) return read<Words>(from);
    int32_t padded[kEdgeLanes] = {};
    for (int lane = 0; lane < present; ++lane) padded[lane] = from[lane];
    return read<Words>(padded);
  }

  // Moves the edges that survive dropout to the front, and counts them.
  static FF_INLINE int compact(const Dropout& dropout, int present, Words& neighbors, Words& edge_ids) {
    const auto keep = dropout.keeps(edge_ids);
#if defined(__AVX512F__)
    const auto mask = __mmask16(_bzhi_u32(_mm512_movepi32_mask(__m512i(keep)), present));
    neighbors = Words(_mm512_mask_compress_epi32(__m512i(neighbors), mask, __m512i(neighbors)));
    edge_ids = Words(_mm512_mask_compress_epi32(__m512i(edge_ids), mask, __m512i(edge_ids)));
    return __builtin_popcount(mask);
#elif defined(__AVX2__)
    const unsigned mask = _bzhi_u32(_mm256_movemask_ps(__m256(keep)), present);
    const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kSetLanes.of[mask]));
    neighbors = Words(_mm256_permutevar8x32_epi32(__m256i(neighbors), order));
    edge_ids = Words(_mm256_permutevar8x32_epi32(__m256i(edge_ids), order));
    return __builtin_popcount(mask);
#else
    int kept = 0;
    for (int lane = 0; lane < present; ++lane) {
      neighbors[kept] = neighbors[lane];
      edge_ids[kept] = edge_ids[lane];
      kept += keep[lane] & 1;
    }
    return kept;
#endif
  }

  // For each 8-bit mask, the positions of its set bits, one to a byte.
  struct SetLanes {
    int64_t of[256] = {};
    constexpr SetLanes() {
      for (int mask = 0; mask < 256; ++mask)
        for (int lane = 7; lane >= 0; --lane)
          if (mask >> lane & 1) of[mask] = of[mask] << 8 | lane;
    }
  };
  static constexpr SetLanes kSetLanes{};

  // Every second lane of two vectors, starting with lane `kFirst`.
  template <int kFirst>
  static FF_INLINE Vec<A> alternate_lanes(Vec<A> low, Vec<A> high) {
    decltype(low < high) pick;
    for (int lane = 0; lane < kLanes<A>; ++lane) pick[lane] = 2 * lane + kFirst;
#ifdef __clang__
    Vec<A> picked;
    for (int lane = 0; lane < kLanes<A>; ++lane)
      picked[lane] = pick[lane] < kLanes<A> ? low[pick[lane]] : high[pick[lane] - kLanes<A>];
    return picked;
#else
    return __builtin_shuffle(low, high, pick);
#endif
  }
};

// Fetches gathered rows a fixed number of cache lines ahead of their use.
struct Prefetcher {
  static constexpr int kSpanBytes = 512, kBytesAhead = 8192;
  const char* base;
  int64_t stride;
  int bytes, distance;

  // Covers up to `kSpanBytes` of each row, from byte `offset`. Features that fit the L2 cache need none.
  Prefetcher(const Walk& walk, int64_t row_bytes, int64_t offset)
      : base(static_cast<const char*>(walk.gathered) + offset), stride(row_bytes) {
    const bool wanted = walk.adjacency.columns * row_bytes > (1 << 20) && offset % kSpanBytes == 0;
    bytes = wanted ? int(smaller<int64_t>(row_bytes - offset, kSpanBytes)) : 0;
    distance = smaller(kLookAhead, kBytesAhead / larger(bytes, 1));
    if (bytes && row_bytes % 64 && 64 % row_bytes) bytes += 63;  // such rows straddle one more line
  }

  template <int kLeast = 0>
  FF_INLINE void fetch(int32_t column) const {
    prefetch<kLeast>(base, column * stride, bytes);
  }

  void start(const int32_t* columns, int count) const {
    if (bytes)
      for (int e = 0; e < smaller(count, distance); ++e) fetch(columns[e]);
  }
};

// Below this many edges and rows, waking other threads costs more than they save.
inline int threads_for(const Walk& walk) {
  const int64_t work = (int64_t{walk.adjacency.edges} + 4 * int64_t{walk.adjacency.rows}) * (walk.width + 32);
  return int(larger<int64_t>(1, smaller<int64_t>(walk.place.threads, work >> 17)));
}

// Shares the schedule among the threads of a parallel region. A thread starts on the rows that the passes
// over nodes give it, which are still in its cache, and then helps the others. Tasks are few and long, so
// that threads seldom fault in the same huge page.
class SharedItems {
  struct alignas(64) Range {
    int64_t next, end;
  };

 public:
  static size_t bytes(int threads) { return threads * sizeof(Range); }

  SharedItems(const Adjacency& adjacency, int threads, char* memory)
      : ranges_(reinterpret_cast<Range*>(memory)), threads_(threads), chunks_(adjacency.num_chunks) {
    const int64_t rows = adjacency.num_items() - chunks_;
    row_step_ = larger<int64_t>(ceil_div(rows, 16 * threads), kBlockRows);
    for (int t = 0; t < threads; ++t)
      ranges_[t] = {chunks_ + rows * t / threads, chunks_ + rows * (t + 1) / threads};
  }

  // Calls `body(first, last, are_chunks)`, and returns when all threads have finished.
  template <class Body>
  void each(Body body) const {
    const int64_t chunk_step = chunks_ / (16 * threads_) + 1;
#pragma omp for schedule(dynamic) nowait
    for (int64_t first = 0; first < chunks_; first += chunk_step)
      body(first, smaller(first + chunk_step, chunks_), true);
    for (int turn = 0; turn < threads_; ++turn) {
      Range& range = ranges_[(omp_get_thread_num() + turn) % threads_];
      for (int64_t first; (first = __atomic_fetch_add(&range.next, row_step_, __ATOMIC_RELAXED)) < range.end;)
        body(first, smaller(first + row_step_, range.end), false);
    }
#pragma omp barrier
  }

 private:
  Range* ranges_;
  int threads_;
  int64_t chunks_, row_step_;
};

}  // namespace
}  // namespace fastfagcn

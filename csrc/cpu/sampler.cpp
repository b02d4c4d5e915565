// Nearly every access here misses the cache, so each loop finds its addresses, and prefetches them, well
// ahead.
#include "cpu/sampler.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "cpu/openmp.h"

namespace fastfagcn::cpu {
namespace {

constexpr int kAhead = 16;

int threads_for(int64_t edges, int threads) { return int(std::clamp<int64_t>(edges >> 14, 1, threads)); }

// SplitMix64 (Steele, Lea and Flood, 2014), with a stream for each row.
class Random {
 public:
  Random(uint64_t seed, int32_t stream) : state_(mix(mix(seed) + uint32_t(stream))) {}

  int32_t below(int32_t bound) {
    return int32_t(__uint128_t(mix(state_ += 0x9E3779B97F4A7C15)) * uint32_t(bound) >> 64);
  }

 private:
  static uint64_t mix(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  }

  uint64_t state_;
};

// A set of small numbers for each thread. It is allocated beforehand, as no exception may leave a parallel
// region.
class ThreadSets {
 public:
  struct Set {
    uint64_t* words;

    bool insert(int32_t value) const {
      const uint64_t bit = uint64_t{1} << (value & 63), before = words[value >> 6];
      words[value >> 6] = before | bit;
      return !(before & bit);
    }

    void clear(const int32_t* members, int32_t count) const {
      for (int32_t k = 0; k < count; ++k) words[members[k] >> 6] = 0;
    }
  };

  // The padding keeps threads off each other's cache lines.
  ThreadSets(int32_t bound, int threads) : stride_(bound / 64 + 17), words_(stride_ * threads) {}

  Set own() { return {words_.data() + stride_ * omp_get_thread_num()}; }

 private:
  size_t stride_;
  std::vector<uint64_t> words_;
};

void place_own_ends(EdgeBlock edges, int32_t first, int32_t last, int64_t* cursors, int32_t* neighbors,
                    int32_t* edge_ids) {
  constexpr int kEdges = 128;
  int32_t rows[2 * kEdges], columns[2 * kEdges], ids[2 * kEdges];
  int64_t slots[2 * kEdges];
  for (int64_t start = 0; start < edges.count; start += kEdges) {
    int count = 0;
    const auto offer = [&](int32_t row, int32_t column, int64_t e) {  // with no branch, which is a coin toss
      rows[count] = row, columns[count] = column, ids[count] = int32_t(edges.first_id + e);
      count += (uint32_t(row - first) < uint32_t(last - first)) & (edges.keeps_loops | (row != column));
    };
    const auto store = [&](const int32_t* values, int32_t* array) {
      if (!array) return;
      for (int k = 0; k < count; ++k) __builtin_prefetch(array + slots[k], 1);
      for (int k = 0; k < count; ++k) array[slots[k]] = values[k];
    };
    for (int64_t e = start; e < std::min(start + kEdges, edges.count); ++e) {
      offer(edges.targets[e], edges.sources[e], e);
      if (edges.both_ways) offer(edges.sources[e], edges.targets[e], e);
    }
    for (int k = 0; k < count; ++k) __builtin_prefetch(cursors + rows[k], 1);
    for (int k = 0; k < count; ++k) slots[k] = cursors[rows[k]]++;
    store(columns, neighbors);
    store(ids, edge_ids);
  }
}

// Floyd's algorithm: `count` distinct positions below `length`, in time that does not depend on `length`.
void choose_positions(Random random, int32_t length, int32_t count, ThreadSets::Set chosen,
                      int32_t* positions) {
  for (int32_t k = 0; k < count; ++k) {
    const int32_t newest = length - count + k, position = random.below(newest + 1);
    positions[k] = chosen.insert(position) ? position : newest;
    chosen.insert(positions[k]);
  }
  chosen.clear(positions, count);
}

}  // namespace

void place_ends(EdgeBlock edges, int32_t first, int32_t last, int64_t* cursors, int32_t* neighbors,
                int32_t* edge_ids, int threads) {
  // A thread reads all edges and keeps the ends in its own rows, so each row keeps the order of the list.
  const int ranges = std::min(threads_for(edges.count, threads), 8);
  const auto bound = [=](int64_t range) { return int32_t(first + (last - first) * range / ranges); };
#pragma omp parallel for num_threads(ranges)
  for (int range = 0; range < ranges; ++range)
    place_own_ends(edges, bound(range), bound(range + 1), cursors, neighbors, edge_ids);
}

void drop_repeats(Rows rows, int32_t num_nodes, int threads) {
  threads = threads_for(rows.count, threads);
  ThreadSets sets(num_nodes, threads);
#pragma omp parallel for num_threads(threads) schedule(dynamic, 1024)
  for (int64_t r = 0; r < rows.count; ++r) {
    const ThreadSets::Set seen = sets.own();
    int32_t *row = rows.neighbors + rows.starts[r], kept = 0;
    for (int64_t k = 0, listed = rows.starts[r + 1] - rows.starts[r]; k < listed; ++k) {
      const int32_t neighbor = row[kept] = row[k];
      kept += seen.insert(neighbor);
    }
    seen.clear(row, kept);
    rows.lengths[r] = kept;
  }
}

void drop_pairs(Rows rows, const int64_t* pairs, int64_t count) {
  const int64_t *own = pairs, *end = pairs + count;
  for (int64_t r = 0; r < rows.count; ++r) {
    own = std::lower_bound(own, end, r << 32);
    const int64_t* own_end = std::lower_bound(own, end, (r + 1) << 32);
    if (own == own_end) continue;
    int32_t *neighbors = rows.neighbors + rows.starts[r], *ids = rows.edge_ids + rows.starts[r], kept = 0;
    // A row's few pairs set few of these bits, so most of its neighbours need no search.
    uint64_t may_be_named = 0;
    for (const int64_t* pair = own; pair < own_end; ++pair) may_be_named |= uint64_t{1} << (*pair & 63);
    for (int32_t k = 0; k < rows.lengths[r]; ++k) {
      const int32_t neighbor = neighbors[k];
      if (may_be_named >> (neighbor & 63) & 1 && std::binary_search(own, own_end, r << 32 | neighbor))
        continue;
      neighbors[kept] = neighbor, ids[kept++] = ids[k];
    }
    rows.lengths[r] = kept;
  }
}

void draw_neighbors(Rows rows, const int32_t* streams, uint64_t seed, bool replace, Rows drawn, int threads) {
  if (rows.count == 0) return;
  threads = threads_for(drawn.starts[rows.count], threads);
  ThreadSets sets(*std::max_element(rows.lengths, rows.lengths + rows.count), threads);
  const auto is_whole = [&](int64_t r) { return !replace && drawn.lengths[r] == rows.lengths[r]; };
#pragma omp parallel for num_threads(threads) schedule(dynamic, 16)
  for (int64_t first = 0; first < rows.count; first += kAhead) {
    const int64_t last = std::min(first + kAhead, rows.count);
    // The chosen positions wait where their neighbours will go.
    for (int64_t r = first; r < last; ++r) {
      const auto prefetch = [&, start = rows.starts[r]](int32_t position) {
        __builtin_prefetch(rows.neighbors + start + position);
        if (rows.edge_ids) __builtin_prefetch(rows.edge_ids + start + position);
      };
      prefetch(0);
      if (is_whole(r)) continue;
      Random random(seed, streams ? streams[r] : int32_t(r));
      int32_t *positions = drawn.neighbors + drawn.starts[r], count = drawn.lengths[r];
      if (replace) std::generate_n(positions, count, [&] { return random.below(rows.lengths[r]); });
      else choose_positions(random, rows.lengths[r], count, sets.own(), positions);
      std::for_each(positions, positions + count, prefetch);
    }
    for (int64_t r = first; r < last; ++r) {
      const int32_t *positions = drawn.neighbors + drawn.starts[r], count = drawn.lengths[r];
      const auto take = [&](const int32_t* from, int32_t* to) {
        from += rows.starts[r], to += drawn.starts[r];
        if (is_whole(r)) std::copy_n(from, count, to);
        else
          for (int32_t k = 0; k < count; ++k) to[k] = from[positions[k]];
      };
      if (rows.edge_ids) take(rows.edge_ids, drawn.edge_ids);
      take(rows.neighbors, drawn.neighbors);
    }
  }
}

int32_t relabel(int32_t* ids, int64_t count, int32_t* nodes, int32_t known, int32_t capacity) {
  // Open addressing, at most half full. Its size follows the sample's, not the graph's.
  struct Entry {
    int32_t id, position;
  };
  int bits = 1;
  while ((int64_t{1} << bits) < 2 * int64_t{capacity}) ++bits;
  std::vector<Entry> table(size_t{1} << bits, Entry{-1, -1});
  const auto home = [bits](int32_t id) { return size_t(uint64_t(id) * 0x9E3779B97F4A7C15 >> (64 - bits)); };
  const auto find = [&](int32_t id) -> Entry& {
    size_t slot = home(id);
    while (table[slot].id >= 0 && table[slot].id != id) slot = (slot + 1) & (table.size() - 1);
    return table[slot];
  };
  for (int32_t position = known; position-- > 0;) find(nodes[position]) = {nodes[position], position};
  for (int64_t k = 0; k < count; ++k) {
    __builtin_prefetch(&table[home(ids[std::min(k + kAhead, count - 1)])], 1);
    Entry& entry = find(ids[k]);
    if (entry.id < 0) {
      entry = {ids[k], known};
      nodes[known++] = ids[k];
    }
    ids[k] = entry.position;
  }
  return known;
}

int32_t transpose(Csr from, int32_t rows, int32_t columns, Csr to) {
  // offsets[c + 1] holds the length of new row c, then its start, and advances from there to its end.
  int32_t *cursors = to.offsets + 1, start = 0, longest = 0;
  std::fill_n(to.offsets, columns + 1, 0);
  for (int32_t e = 0, count = from.offsets[rows]; e < count; ++e) ++cursors[from.neighbors[e]];
  for (int32_t column = 0; column < columns; ++column) {
    longest = std::max(longest, cursors[column]);
    start += std::exchange(cursors[column], start);
  }
  for (int32_t row = 0; row < rows; ++row) {
    for (int32_t e = from.offsets[row], end = from.offsets[row + 1]; e < end; ++e) {
      const int32_t slot = cursors[from.neighbors[e]]++;
      to.neighbors[slot] = row;
      to.edge_ids[slot] = from.edge_ids ? from.edge_ids[e] : e;
    }
  }
  return longest;
}

}  // namespace fastfagcn::cpu

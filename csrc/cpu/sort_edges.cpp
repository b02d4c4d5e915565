// A counting sort straight into the result, so that a large graph's only temporary memory is one row for each
// thread.
#include "sort_edges.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace fastfagcn::cpu {
namespace {

int threads_for(int64_t edges, Executor executor) {
  return int(std::clamp<int64_t>(edges >> 12, 1, executor.threads));
}

template <class Index>
EdgeSurvey survey(const EdgeList& edges, Executor executor) {
  const auto* sources = static_cast<const Index*>(edges.data);
  const Index* targets = sources + edges.row_stride;
  int64_t out_of_range = 0, loops = 0;
#pragma omp parallel for num_threads(threads_for(edges.count, executor)) reduction(+ : out_of_range, loops)
  for (int64_t e = 0; e < edges.count; ++e) {
    const int64_t source = sources[e * edges.edge_stride], target = targets[e * edges.edge_stride];
    out_of_range +=
        (uint64_t(source) >= uint64_t(edges.sources)) | (uint64_t(target) >= uint64_t(edges.targets));
    loops += source == target;
  }
  return {out_of_range, loops};
}

constexpr int kLongestRanked = 128;
constexpr int kEdgesAhead = 24, kEdgesInCache = 1 << 17;

// Moves each entry to its rank, found by comparing all pairs in vectors. On a short row that is several times
// as fast as a sort, whose branches cannot be predicted.
void sort_by_rank(int32_t* neighbors, int32_t* ids, int length) {
  typedef int32_t Lanes __attribute__((vector_size(16)));
  constexpr int kVectors = 4, kStep = 4 * kVectors;
  int32_t old_neighbors[kLongestRanked + kStep], old_ids[kLongestRanked];
  std::copy_n(neighbors, length, old_neighbors);
  std::copy_n(ids, length, old_ids);
  std::fill_n(old_neighbors + length, kStep, 0);
  for (int first = 0; first < length; first += kStep) {
    Lanes own[kVectors], ranks[kVectors] = {};
    std::memcpy(own, old_neighbors + first, sizeof own);
    for (int other = 0; other < length; ++other)
      FF_UNROLLED(v, kVectors)  // true is -1, so an equal neighbour counts if it came earlier
        ranks[v] -= own[v] - (Lanes{0, 1, 2, 3} + (first + 4 * v) > other) > old_neighbors[other];
    int32_t slots[kStep];
    std::memcpy(slots, ranks, sizeof slots);
    for (int k = first; k < std::min(first + kStep, length); ++k)
      neighbors[slots[k - first]] = old_neighbors[k], ids[slots[k - first]] = old_ids[k];
  }
}

// From each row's length in offsets[row + 1] to its start there. Placing the row's edges then advances that
// to its end. Returns the longest length.
int32_t accumulate(int32_t* offsets, int32_t num_rows) {
  int32_t start = offsets[0] = 0, longest = 0;
  for (int32_t row = 0; row < num_rows; ++row) {
    const int32_t length = offsets[row + 1];
    offsets[row + 1] = start;
    start += length;
    longest = std::max(longest, length);
  }
  return longest;
}

bool is_symmetric(const SortEdges& call) {
  const Csr &in = call.incoming, &out = call.outgoing;
  return call.edges.sources == call.edges.targets &&
         std::equal(in.offsets, in.offsets + call.edges.targets + 1, out.offsets) &&
         std::equal(in.neighbors, in.neighbors + call.total(), out.neighbors);
}

// One direction: `rows[e]` names the row that edge e belongs to.
template <class Index>
struct Direction {
  const SortEdges& call;
  const Index *rows, *columns;
  int32_t num_rows;
  Csr csr;

  // Calls `visit(row, column, id)` for the edges of rows [first, last), in order of id.
  // `foresee(row)` is told of a row of that range a little before its turn.
  template <class Visit, class Foresee>
  void each_edge(int32_t first, int32_t last, Visit visit, Foresee foresee) const {
    if (first == last) return;
    const int64_t count = call.edges.count, stride = call.edges.edge_stride;
    const bool drop_loops = call.dropped_loops > 0;
    const int64_t foreseen = count > kEdgesInCache ? count - kEdgesAhead : 0;
    int32_t id = 0;
    for (int64_t e = 0; e < count; ++e) {
      const auto row = int32_t(rows[e * stride]), column = int32_t(columns[e * stride]);
      if (e < foreseen) {
        const auto soon = int32_t(rows[(e + kEdgesAhead) * stride]);
        foresee(uint32_t(soon - first) < uint32_t(last - first) ? soon : first);
      }
      if (drop_loops && row == column) continue;
      if (uint32_t(row - first) < uint32_t(last - first)) visit(row, column, id);
      ++id;
    }
    for (int32_t row = first; row < std::min(last, call.added_loops); ++row) visit(row, row, id + row);
  }

  void count(int32_t first, int32_t last) const {
    int32_t* counts = csr.offsets + 1;
    std::fill(counts + first, counts + last, 0);
    each_edge(
        first, last, [=](int32_t row, int32_t, int32_t) { ++counts[row]; },
        [=](int32_t row) { __builtin_prefetch(counts + row, 1); });
  }

  void scatter(int32_t first, int32_t last) const {
    const Csr to = csr;
    each_edge(
        first, last,
        [=](int32_t row, int32_t column, int32_t id) {
          const int32_t slot = to.offsets[row + 1]++;
          to.neighbors[slot] = column;
          to.edge_ids[slot] = id;
        },
        [=](int32_t row) {
          __builtin_prefetch(to.neighbors + to.offsets[row + 1], 1);
          __builtin_prefetch(to.edge_ids + to.offsets[row + 1], 1);
        });
  }

  // Orders a row by neighbour and then id, and says whether a neighbour repeats.
  bool sort_row(int32_t row, std::vector<uint64_t>& keys) const {
    int32_t *neighbors = csr.neighbors + csr.offsets[row], *ids = csr.edge_ids + csr.offsets[row];
    const int32_t length = csr.offsets[row + 1] - csr.offsets[row];
    const auto sorted = int32_t(std::is_sorted_until(neighbors, neighbors + length) - neighbors);
    if (length <= 5 || sorted >= length - 1) {  // the second is a sorted list with its loop added
      for (int32_t next = sorted; next < length; ++next) {
        const int32_t neighbor = neighbors[next], id = ids[next];
        int32_t slot = next;
        for (; slot > 0 && neighbors[slot - 1] > neighbor; --slot)
          neighbors[slot] = neighbors[slot - 1], ids[slot] = ids[slot - 1];
        neighbors[slot] = neighbor, ids[slot] = id;
      }
    } else if (length <= kLongestRanked) {
      sort_by_rank(neighbors, ids, length);
    } else {
      keys.resize(length);
      for (int32_t k = 0; k < length; ++k) keys[k] = uint64_t(neighbors[k]) << 32 | uint32_t(ids[k]);
      std::sort(keys.begin(), keys.end());
      for (int32_t k = 0; k < length; ++k) neighbors[k] = int32_t(keys[k] >> 32), ids[k] = int32_t(keys[k]);
    }
    return std::adjacent_find(neighbors, neighbors + length) != neighbors + length;
  }
};

template <class Index>
GraphTraits sort_large(const SortEdges& call, Executor executor) {
  const auto* sources = static_cast<const Index*>(call.edges.data);
  const Index* targets = sources + call.edges.row_stride;
  const Direction<Index> directions[2] = {{call, targets, sources, call.edges.targets, call.incoming},
                                          {call, sources, targets, call.edges.sources, call.outgoing}};
  const int threads = threads_for(call.total(), executor);
  // A thread reads all edges and keeps those of its own rows: no atomics, and a fixed result.
  const int ranges = std::clamp(threads / 2, 1, 8);
  int32_t longest[2];
  bool has_duplicates = false;
#pragma omp parallel num_threads(threads) reduction(| : has_duplicates)
  {
    const auto share_rows = [&](auto step) {
#pragma omp for
      for (int task = 0; task < 2 * ranges; ++task) {
        const Direction<Index>& direction = directions[task % 2];
        const int64_t rows = direction.num_rows, range = task / 2;
        (direction.*step)(int32_t(rows * range / ranges), int32_t(rows * (range + 1) / ranges));
      }
    };
    share_rows(&Direction<Index>::count);
#pragma omp for
    for (int side = 0; side < 2; ++side)
      longest[side] = accumulate(directions[side].csr.offsets, directions[side].num_rows);
    share_rows(&Direction<Index>::scatter);
#pragma omp for nowait
    for (int32_t node = 0; node < call.edges.sources; ++node)
      call.degree_scale[node] = degree_scale_of(call, node);
    std::vector<uint64_t> keys;
    for (const Direction<Index>& direction : directions) {
#pragma omp for schedule(dynamic, 256) nowait
      for (int32_t row = 0; row < direction.num_rows; ++row) has_duplicates |= direction.sort_row(row, keys);
    }
  }
  return {longest[0], longest[1], !is_symmetric(call), has_duplicates};
}

// A graph that fits a core's cache is counted into place three times: by source, by target, and by source
// again. Each pass keeps the order of the one before, so the rows come out sorted with no comparison. Sorting
// short rows one by one would spend most of its time on wrong guesses of branches.
constexpr int64_t kMostEdgesOfSmall = 1 << 16;

template <class Index>
GraphTraits sort_small(const SortEdges& call, Allocator& allocator) {
  struct Ends {
    int32_t source, target;
  };
  const int32_t total = call.total(), num_sources = call.edges.sources, num_targets = call.edges.targets;
  const Csr in = call.incoming, out = call.outgoing;
  // A dropped loop is written and then overwritten, so the last one needs a place too.
  Ends* const ends =
      reinterpret_cast<Ends*>(allocator.allocate((total + 1) * sizeof(Ends) + num_sources * sizeof(int32_t)));
  int32_t* const next_of_source = reinterpret_cast<int32_t*>(ends + total + 1);

  const auto* given = static_cast<const Index*>(call.edges.data);
  const int64_t count = call.edges.count, stride = call.edges.edge_stride, row_stride = call.edges.row_stride;
  const bool keeps_loops = call.dropped_loops == 0;
  int32_t id = 0;
  for (int64_t e = 0; e < count; ++e) {
    const Ends edge = {int32_t(given[e * stride]), int32_t(given[e * stride + row_stride])};
    ends[id] = edge;
    id += keeps_loops | (edge.source != edge.target);
  }
  for (int32_t node = 0; id < total; ++node) ends[id++] = {node, node};

  std::fill_n(in.offsets + 1, num_targets, 0), std::fill_n(out.offsets + 1, num_sources, 0);
  for (id = 0; id < total; ++id) ++in.offsets[ends[id].target + 1], ++out.offsets[ends[id].source + 1];
  const int32_t longest_in = accumulate(in.offsets, num_targets);
  const int32_t longest_out = accumulate(out.offsets, num_sources);
  std::copy_n(out.offsets + 1, num_sources, next_of_source);

  for (id = 0; id < total; ++id) out.edge_ids[next_of_source[ends[id].source]++] = id;
  bool has_duplicates = false;
  for (int32_t k = 0; k < total; ++k) {
    const int32_t id = out.edge_ids[k];
    const Ends edge = ends[id];
    const int32_t slot = in.offsets[edge.target + 1]++;
    in.neighbors[slot] = edge.source, in.edge_ids[slot] = id;
  }
  Ends before = {-1, -1};
  for (int32_t k = 0; k < total; ++k) {
    const int32_t id = in.edge_ids[k];
    const Ends edge = ends[id];
    const int32_t slot = out.offsets[edge.source + 1]++;
    out.neighbors[slot] = edge.target, out.edge_ids[slot] = id;
    has_duplicates |= (edge.source == before.source) & (edge.target == before.target);
    before = edge;
  }
  for (int32_t node = 0; node < num_sources; ++node) call.degree_scale[node] = degree_scale_of(call, node);
  return {longest_in, longest_out, !is_symmetric(call), has_duplicates};
}

template <class Index>
GraphTraits sort(const SortEdges& call, Executor executor, Allocator& allocator) {
  const bool is_small = std::max(call.total(), call.edges.sources) <= kMostEdgesOfSmall;
  return is_small ? sort_small<Index>(call, allocator) : sort_large<Index>(call, executor);
}

}  // namespace

const EdgeSorter kEdgeSorter = {
    [](const EdgeList& edges, Executor executor, Allocator&) {
      return edges.wide ? survey<int64_t>(edges, executor) : survey<int32_t>(edges, executor);
    },
    [](const SortEdges& call, Executor executor, Allocator& allocator) {
      return (call.edges.wide ? sort<int64_t> : sort<int32_t>)(call, executor, allocator);
    },
};

}  // namespace fastfagcn::cpu

// A block of rows whose edges are laid out flat, so that dropout and gates are computed in whole vectors
// however short the rows are.
#pragma once
#include <initializer_list>

#include "cpu/cache.h"
#include "cpu/lanes.h"

namespace fastfagcn {
namespace {

constexpr int kBlockRows = 128;
constexpr int kEdgeLanes = kLanes<float>;
constexpr int kLookAhead = 64;  // edges past the last that whole vectors and prefetching may read
constexpr int kRowsAhead = 4;   // the same for rows

// How many edges ahead of its use a gathered row is asked for. Further ahead, rows would push one another out
// of the first-level cache. None is asked for if all fit the second level; a small slice of a large batch
// would fit too, but is not there yet.
inline int edges_ahead(const Walk& walk, int64_t row_bytes) {
  if (!walk.streamed && walk.adjacency.columns * row_bytes <= walk.core_cache_bytes) return 0;
  return row_bytes > 1024 ? 8 : int(larger<int64_t>(16, smaller<int64_t>(kLookAhead, 4096 / row_bytes)));
}

// A block takes no further row once it has this many edges, so that their weights stay in the cache.
inline int block_edges(const Walk& walk) { return larger(2048 / walk.heads, 256); }

class Block {
 public:
  int num_rows, num_edges;
  int32_t rows[kBlockRows + kRowsAhead];
  int32_t starts[kBlockRows + 1];  // of each row's edges, and then their end
  const int32_t *columns, *ids;
  const int32_t* weight_ids;  // each edge's index into the weights: its id, or its place in the graph's lists

  static int64_t most_edges(const Walk& walk) {
    return smaller<int64_t>(walk.adjacency.edges, int64_t{walk.adjacency.longest} + block_edges(walk));
  }
  static size_t bytes(const Walk& walk) { return capacity(walk) * 14; }

  // `walk` outlives the block, and `memory` holds `bytes`. With `drops`, dropped edges are left out.
  Block(const Walk& walk, bool needs_ids, bool drops, char* memory)
      : walk_(walk), needs_ids_(needs_ids), drops_(drops), full_(block_edges(walk)) {
    own_columns_ = reinterpret_cast<int32_t*>(memory);
    own_ids_ = own_columns_ + capacity(walk);
    places_ = own_ids_ + capacity(walk);
    survivors_ = reinterpret_cast<Survivors*>(places_ + capacity(walk));
    starts[0] = 0;
  }

  // Takes items from `first` on, and returns the first one not taken.
  int64_t take(int64_t first, int64_t last) {
    const Adjacency& adjacency = walk_.adjacency;
    last = smaller(last, first + kBlockRows);
    listed_edges_ = 0;
    const int64_t next = adjacency.ordered || first < adjacency.num_chunks ? copy_items(first, last)
                                                                           : point_at_rows(first, last);
    for (int r = 0; r < kRowsAhead; ++r) rows[num_rows + r] = num_rows ? rows[num_rows - 1] + 1 + r : 0;
    if (drops_) drop_edges();
    weight_ids = walk_.weights_are_listed ? places_ : ids;
    fetched_bytes_ = 0;
    return next;
  }

  // Asks for the first gathered rows. Within the graph's own lists, the block before has done so.
  void fetch_first_rows(int count, int64_t row_bytes) const {
    if (columns != own_columns_) return;
    for (int e = 0; e < smaller(count, num_edges); ++e)
      for (int byte = 0; byte < smaller<int64_t>(row_bytes, 512); byte += 64)
        prefetch(walk_.gathered, columns[e] * row_bytes + byte);
  }

  // Asks for the next block's share of the edge lists, in step with the `done` edges of this one.
  void fetch_upcoming(int done) {
    if (listed_edges_ == 0 || done == 0) return;
    const int64_t start = listed_end_ * int64_t{sizeof(int32_t)};
    const int64_t end = int64_t{listed_edges_} * done / num_edges * sizeof(int32_t);
    for (; fetched_bytes_ < end; fetched_bytes_ += 64) {
      prefetch<Keep::kBriefly>(walk_.adjacency.neighbors, start + fetched_bytes_);
      if (needs_ids_ || drops_) prefetch<Keep::kBriefly>(walk_.adjacency.edge_ids, start + fetched_bytes_);
    }
  }

 protected:
  const Walk& walk_;

 private:
  struct Survivors {  // of one vector of edges
    uint32_t lanes, before;
  };

  const bool needs_ids_, drops_;
  const int full_;
  int32_t *own_columns_, *own_ids_, *places_;
  Survivors* survivors_;
  int fetched_bytes_;
  int listed_edges_, listed_end_;  // where the block lies in a large graph's edge lists

  static size_t capacity(const Walk& walk) {
    return size_t(ceil_div(most_edges(walk) + kLookAhead, 64) + 1) * 64;
  }

  // Notes that `count` edges, from the block's edge `first` on, lie in the graph's lists from `place` on.
  void note_places(int first, int32_t place, int count) const {
    if (!walk_.weights_are_listed) return;
    for (int e = 0; e < count; e += kEdgeLanes)
      write(places_ + first + e, Words(lane_numbers<Words>()) + uint32_t(place + e));
  }

  // Rows in their own order have their edges side by side already. A hub ends the block.
  int64_t point_at_rows(int64_t first, int64_t last) {
    const Adjacency& adjacency = walk_.adjacency;
    const int32_t row = int32_t(first - adjacency.num_chunks), longest = adjacency.longest;
    const int32_t* __restrict offsets = adjacency.offsets + row;
    const int32_t base = offsets[0];
    const int offered = int(last - first);
    int taken = 0;
    // A vector of rows at a time while all of them fit, and then one by one.
    for (; taken + kEdgeLanes <= offered && offsets[taken + kEdgeLanes - 1] - base < full_;
         taken += kEdgeLanes) {
      const Words ends = read<Words>(offsets + taken + 1);
      if (bits_of(ends - read<Words>(offsets + taken) > uint32_t(longest))) break;
      write(rows + taken, Words(lane_numbers<Words>()) + uint32_t(row + taken));
      write(starts + taken + 1, ends - uint32_t(base));
    }
    for (; taken < offered && offsets[taken] - base < full_ && offsets[taken + 1] - offsets[taken] <= longest;
         ++taken)
      rows[taken] = row + taken, starts[taken + 1] = offsets[taken + 1] - base;
    const int count = starts[taken];
    if (base + count > adjacency.edges - kLookAhead) return copy_items(first, last);
    num_rows = taken, num_edges = count;
    columns = adjacency.neighbors + base, ids = adjacency.edge_ids + base;
    note_places(0, base, count + kLookAhead);
    if (adjacency.edges > walk_.core_cache_bytes / 2) listed_edges_ = count, listed_end_ = base + count;
    return first + larger(taken, 1);
  }

  int64_t copy_items(int64_t first, int64_t last) {
    const Adjacency adjacency = walk_.adjacency;
    const bool with_ids = needs_ids_ || drops_;
    int32_t *const to_columns = own_columns_, *const to_ids = own_ids_;
    const int64_t term_bytes = walk_.heads * (walk_.dtype == Dtype::kFloat64 ? 16 : 8);
    int taken = 0, count = 0;
    for (const int64_t listed = adjacency.ordered ? adjacency.num_items() : 0; first < last && count < full_;
         ++first) {
      if (first + 8 < listed) {
        const Item soon = adjacency.items[first + 8];
        __builtin_prefetch(adjacency.neighbors + soon.begin);
        if (with_ids) __builtin_prefetch(adjacency.edge_ids + soon.begin);
        prefetch(walk_.row_terms, soon.row * term_bytes);
      }
      const Item item = item_at(adjacency, first);
      if (item.row < 0) continue;
      const int length = item.end - item.begin;
      // Whole vectors are copied, and the excess overwritten, so that short rows cost no branch.
      const bool may_exceed = item.end + kEdgeLanes <= adjacency.edges;
      const auto copy = [&](int32_t* to, const int32_t* from) {
        if (!may_exceed) return void(__builtin_memcpy(to, from, length * sizeof(int32_t)));
        for (int e = 0; e < length; e += kEdgeLanes) write(to + e, read<Words>(from + e));
      };
      if (length) copy(to_columns + count, adjacency.neighbors + item.begin);
      if (length && with_ids) copy(to_ids + count, adjacency.edge_ids + item.begin);
      note_places(count, item.begin, length);
      rows[taken] = item.row;
      starts[++taken] = count += length;
    }
    num_rows = taken;
    use_own_edges(count);
    return first;
  }

  void use_own_edges(int count) {
    num_edges = count;
    columns = own_columns_, ids = own_ids_;
    for (int e = 0; e < kLookAhead; e += kEdgeLanes)
      for (int32_t* list : {own_columns_, own_ids_, places_}) write(list + count + e, Words{});
  }

  void drop_edges() {
    const Dropout dropout(walk_);
    const int32_t *const from_columns = columns, *const from_ids = ids;
    int32_t *const to_columns = own_columns_, *const to_ids = needs_ids_ ? own_ids_ : nullptr;
    int32_t* const places = walk_.weights_are_listed ? places_ : nullptr;
    Survivors* const survivors = survivors_;
    const int count = num_edges;
    uint32_t kept = 0;
    for (int e = 0; e <= count; e += kEdgeLanes) {
      const Words edge_ids = read<Words>(from_ids + e);
      const uint32_t lanes = bits_of(dropout.keeps(edge_ids));
      write(to_columns + kept, compress(read<Words>(from_columns + e), lanes));
      if (to_ids) write(to_ids + kept, compress(edge_ids, lanes));
      if (places) write(places + kept, compress(read<Words>(places + e), lanes));
      survivors[e / kEdgeLanes] = {lanes, kept};
      kept += __builtin_popcount(lanes);
    }
    for (int r = 1, last = num_rows; r <= last; ++r) {
      const Survivors around = survivors[uint32_t(starts[r]) / kEdgeLanes];
      starts[r] =
          around.before + __builtin_popcount(around.lanes & ((1u << uint32_t(starts[r]) % kEdgeLanes) - 1));
    }
    use_own_edges(starts[num_rows]);
  }
};

}  // namespace
}  // namespace fastfagcn

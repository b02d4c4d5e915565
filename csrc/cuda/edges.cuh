// The walk over an item's edges: each lane of a group weighs one edge, and then all fetch its row together.
#pragma once
#include "cuda/lanes.cuh"

namespace fastfagcn {
namespace {

constexpr int kRowsInFlight = 4;

__device__ __forceinline__ NodeTerm<float> load_term(const NodeTerm<float>* from) {
  const float2 term = __ldg(reinterpret_cast<const float2*>(from));
  return {term.x, term.y};
}
__device__ __forceinline__ NodeTerm<double> load_term(const NodeTerm<double>* from) { return *from; }

template <class A>
__device__ __forceinline__ NodeTerm<A> term_or_unit(const void* terms, int node) {
  return terms && node >= 0 ? load_term(static_cast<const NodeTerm<A>*>(terms) + node) : NodeTerm<A>{0, 1};
}

// Loads gathered rows. Rows that will not be met again while they are cached are marked to leave the L2 cache
// first, which keeps the node terms in it.
class RowLoader {
#if __CUDA_ARCH__ >= 800
  uint64_t policy_;

 public:
  __device__ __forceinline__ explicit RowLoader(bool streamed) {
    if (streamed) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy_));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy_));
  }

  __device__ __forceinline__ uint4 operator()(const uint4* from) const {
    uint4 row;
    asm volatile("ld.global.nc.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(row.x), "=r"(row.y), "=r"(row.z), "=r"(row.w)
                 : "l"(from), "l"(policy_));
    return row;
  }
#else
 public:
  __device__ __forceinline__ explicit RowLoader(bool) {}
  __device__ __forceinline__ uint4 operator()(const uint4* from) const { return __ldg(from); }
#endif
};

__device__ __forceinline__ Item item_or_none(const Adjacency& adjacency, int64_t index, int64_t num_items) {
  return index < num_items ? item_at(adjacency, index) : Item{-1, 0, 0, 0};
}

// One lane's edge. `column` is negative past the item's end.
struct Edge {
  int column, id;
};

// Whether a walk must read the edges' ids to find their weights.
__device__ __forceinline__ bool weighs_by_id(const Walk& walk) {
  return walk.weights && !walk.weights_are_listed;
}

// Reads an item's edges one round ahead, so that a round waits for its rows alone.
class EdgeReader {
 public:
  __device__ __forceinline__ EdgeReader(const Walk& walk, const RowLayout& layout, Item item, bool needs_ids)
      : walk_(walk),
        step_(layout.group),
        position_(unsigned(item.begin) + layout.lane()),
        end_(item.end),
        needs_ids_(needs_ids || walk.seed) {
    fetch();
  }

  __device__ __forceinline__ bool warp_has_more() const { return __any_sync(kWarp, ahead_.column >= 0); }

  __device__ __forceinline__ Edge next() {
    const Edge edge = ahead_;
    position_ += step_;
    fetch();
    return edge;
  }

  // The weight of the edge that `next` has just given, which must exist.
  template <class A>
  __device__ __forceinline__ A weight_of(Edge edge) const {
    if (!walk_.weights) return 1;
    return __ldg(static_cast<const A*>(walk_.weights) +
                 (walk_.weights_are_listed ? position_ - step_ : edge.id));
  }

 private:
  const Walk& walk_;
  unsigned step_, position_, end_;
  bool needs_ids_;
  Edge ahead_;

  __device__ __forceinline__ void fetch() {
    ahead_ = {-1, 0};
    if (position_ >= end_) return;
    ahead_.column = __ldcs(walk_.adjacency.neighbors + position_);
    if (needs_ids_) ahead_.id = __ldcs(walk_.adjacency.edge_ids + position_);
  }
};

// The lanes of this thread's group that hold a live edge, as bits in the warp.
__device__ __forceinline__ unsigned live_lanes(const RowLayout& layout, bool is_live) {
  const unsigned own_group = kWarp >> (32 - layout.group) << (threadIdx.x & 31 & -layout.group);
  return __ballot_sync(kWarp, is_live) & own_group;
}

// Removes the next live lane from `lanes` and returns it, or -1 when none is left.
__device__ __forceinline__ int take_lane(unsigned& lanes) {
  const int lane = 31 - __clz(lanes);
  lanes &= ~(1u << (lane & 31));
  return lane;
}

}  // namespace
}  // namespace fastfagcn

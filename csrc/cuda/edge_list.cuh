// An edge list as the GPU's sorters read it.
#pragma once
#include "cuda/runtime.cuh"
#include "sort_edges.h"

namespace fastfagcn::gpu {
namespace {

enum End { kSource, kTarget };

__device__ int64_t end_at(const EdgeList& edges, End end, int64_t position) {
  const int64_t offset = end * edges.row_stride + position * edges.edge_stride;
  return edges.wide ? static_cast<const int64_t*>(edges.data)[offset]
                    : static_cast<const int32_t*>(edges.data)[offset];
}

// The edges by id: those kept from the list, and then the added loops.
struct Numbered {
  EdgeList edges;
  const int32_t* positions;  // of the kept edges in the list; null if that is all of them
  int32_t kept, total;

  __device__ int32_t end_of(End end, int32_t id) const {
    return id >= kept ? id - kept : int32_t(end_at(edges, end, positions ? positions[id] : id));
  }
};

__device__ void raise_to(int32_t* largest, int32_t value) {
  if (value > *largest) atomicMax(largest, value);
}

}  // namespace
}  // namespace fastfagcn::gpu

// Turns an edge list into CSR in both directions. fastfagcn/kernels/sort_edges.py defines the result.
#pragma once
#include "kernels.h"

namespace fastfagcn {

// A (2, count) array of int32 or int64 with any strides.
struct EdgeList {
  const void* data;
  bool wide;
  int64_t count, row_stride, edge_stride;
  int32_t sources, targets;  // how many nodes may stand in each row
};

struct EdgeSurvey {
  int64_t out_of_range, loops;
};

struct Csr {
  int32_t *offsets, *neighbors, *edge_ids;
};

struct SortEdges {
  EdgeList edges;
  int32_t dropped_loops;  // all that the survey counted, or none
  int32_t added_loops;    // one for each target, or none
  Csr incoming, outgoing;

  int32_t kept() const { return int32_t(edges.count - dropped_loops); }
  int32_t total() const { return kept() + added_loops; }
};

struct GraphTraits {
  int32_t longest_incoming, longest_outgoing, asymmetric, has_duplicates;
};

struct EdgeSorter {
  EdgeSurvey (*survey)(const EdgeList&, Place, Allocator&);
  GraphTraits (*sort)(const SortEdges&, Place, Allocator&);
};

namespace cpu {
extern const EdgeSorter kEdgeSorter;
}
namespace gpu {
extern const EdgeSorter kEdgeSorter;
}

}  // namespace fastfagcn

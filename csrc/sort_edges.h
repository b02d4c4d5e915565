// Turns an edge list into CSR in both directions. fastfagcn/kernels/sort_edges.py defines the result.
#pragma once
#include <math.h>

#include "common.h"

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
  double* degree_scale;  // for each source

  int32_t kept() const { return int32_t(edges.count - dropped_loops); }
  int32_t total() const { return kept() + added_loops; }
};

// The inverse square root of a node's in-degree, or 0. Past the targets, a node has at most its own loop.
FF_INLINE double degree_scale_of(const SortEdges& call, int64_t node) {
  const int32_t* offsets = call.incoming.offsets;
  const double degree = node < call.edges.targets ? offsets[node + 1] - offsets[node] : call.added_loops > 0;
  return degree > 0 ? 1 / sqrt(degree) : 0;
}

struct GraphTraits {
  int32_t longest_incoming, longest_outgoing, asymmetric, has_duplicates;
};

struct EdgeSorter {
  EdgeSurvey (*survey)(const EdgeList&, Executor, Allocator&);
  GraphTraits (*sort)(const SortEdges&, Executor, Allocator&);
};

namespace cpu {
extern const EdgeSorter kEdgeSorter;
}
namespace gpu {
extern const EdgeSorter kEdgeSorter;
}

}  // namespace fastfagcn

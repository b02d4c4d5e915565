// The calls that every native backend serves. Pointers are trusted: Python checks each tensor first.
// fastfagcn/kernels/ has records of the same names, from which the bindings fill these field by field.
#pragma once
#include <cstddef>
#include <cstdint>

namespace fastfagcn {

// The type of the features. Scores, weights and sums are double for kFloat64 and float otherwise.
enum class Dtype : int { kFloat32, kFloat64, kBFloat16, kFloat16 };

// The function of an edge's score that weighs it. csrc/gates.h defines them.
enum class GateKind : int { kNone, kTanh, kSigmoid, kRelu, kSoftmax, kIdentity };

// A run of one row's edges or, in `Adjacency::hubs`, the run of chunks that make up a row.
struct alignas(16) Item {
  int32_t row, begin, end, unused;
};

// One direction of a graph as CSR, with its schedule (see fastfagcn/graph/schedule.py).
struct Adjacency {
  const int32_t *offsets, *neighbors, *edge_ids;
  const Item* hubs;   // rows of more than `longest` edges
  const Item* items;  // the hubs' chunks and then, if `ordered`, all other rows in visiting order
  int32_t rows, columns, edges, num_hubs, num_chunks, longest;
  bool ordered;

  // Without an order every row is an item, and hubs are passed over when their turn comes.
  int64_t num_items() const { return int64_t{num_chunks} + rows - (ordered ? num_hubs : 0); }
};

// What an edge needs from one of its ends, side by side so that it costs one cache miss.
template <class A>
struct alignas(2 * sizeof(A)) NodeTerm {
  A score, scale;
};

// What the softmax needs from an edge's target: its largest exponent, and 1 / its denominator. In the
// backward pass that inverse is part of the target's scale, and `factor` is D times it.
template <class A>
struct alignas(2 * sizeof(A)) SoftmaxTerm {
  A peak, factor;
};

// Where a call runs.
struct Executor {
  int threads;  // CPU
  int device;   // GPU
  void* stream;
};

// Shared by all calls: which edges to walk, and what each of them weighs. Every matrix has the shape
// (batch, nodes, heads, width) and every table of terms (batch, nodes, heads). A batch has only one head.
struct Walk {
  Adjacency adjacency;
  // Both or neither. Only the CPU's plain gather also takes the rows' alone, and then needs no terms.
  const double *row_scale, *column_scale;
  bool backward;  // the rows are then the sources, and the columns the targets
  Dtype dtype;
  int32_t batch, heads, width;
  const void* gathered;  // a matrix of the columns
  GateKind gate_kind;
  double negative_slope;
  void* row_terms;  // NodeTerm for each row and column; null where no node has a score or a scale
  void* column_terms;
  void* softmax_terms;      // for each target, under the softmax only
  const void* edge_scores;  // (edge id, heads), or null
  const void* weights;      // by edge id, or null
  bool weights_are_listed;  // they are then in the order of `adjacency.neighbors` instead
  const int64_t* seed;      // null without dropout
  double dropout;
  uint32_t first_id = 0;  // Dropout numbers (slice, edge id, head) in order. This is the first slice's start.
  int tile_bytes;         // GPU: how much of each row one pass gathers
  int64_t core_cache_bytes;  // CPU: the size of a core's second-level cache
  bool streamed;  // whether to keep out of the cache: on a GPU the gathered rows, on a CPU the results
  Executor executor;
};

// With t the gate of (row score + column score + edge score), t' its slope, and w the edge's whole weight:
//   forward    out = eps x0 + sum w t gathered       slopes = sum w t' gathered
//   backward   the same two sums over the transposed graph, with the output's gradient gathered.
// docs/kernels.md derives the gradients from these.
struct Aggregate : Walk {
  void* out;      // backward: the gradient of x
  void* slopes;   // in float for float16 features; null if the targets' scores need no gradient
  const void* x;  // backward: what the forward pass gathered

  // Scores that are products of the features with a gate. The forward pass fills the node terms with them.
  const void *gate, *bias;  // (2, width) and (1), or null
  const void* x0;           // backward: given only when eps needs a gradient
  const void* eps_tensor;   // replaces `eps` when given
  double eps;
  void* grad_x0;          // or null
  void* grad_parameters;  // gate (2 width), bias (1), eps (1)
  // Layers that share one x0 hand its gradient on, and each adds its part. In the first of them x0 is x.
  const void* earlier_grad_x0;  // or null
  bool x0_is_x;                 // x0's gradient is then added to `out`

  // Scores that are given instead, as (nodes, heads). Both passes fill the terms with them. Null is 0.
  const void *row_scores, *column_scores;
  void *grad_row_scores, *grad_column_scores;
  void* grad_edge_scores;  // or null; it is the result of an EdgeDot of slopes
  // The softmax's backward pass subtracts D = G.out from numbers of about its size, so it needs `out`
  // unrounded.
  void* unrounded_out;                          // forward, for 16-bit features: a copy in float; or null
  const void *saved_out, *saved_softmax_terms;  // of the forward pass, both in the type of the sums

  // A side with no nodes has null tables, so the pointers cannot tell.
  bool has_given_scores;
};

// With d = left[row] . gathered[column], for each edge id:
//   out = sum over the batch and the heads of w t d,  or with `of_slopes`, for each head  out = t' (w d - D).
// It is zeroed beforehand if there is dropout, since a dropped edge may be left unwritten.
struct EdgeDot : Walk {
  const void* left;
  void* out;
  bool of_slopes;
};

// out = base + x with elements dropped and the rest scaled up, for dense features on the CPU.
struct DropElements {
  Dtype dtype;
  int64_t count;
  const void* x;
  const void* signs;  // or null; where it is 0 or less, x counts as 0. With x itself, that is a relu.
  const void* base;   // or null
  const int64_t* seed;
  double dropout;
  void* out;
  Executor executor;
};

// Lends one block of memory on the call's device for the length of the call.
struct Allocator {
  virtual char* allocate(size_t bytes) = 0;

 protected:
  ~Allocator() = default;
};

struct Kernels {
  void (*aggregate)(const Aggregate&, Allocator&);
  void (*edge_dot)(const EdgeDot&, Allocator&);
  void (*drop_elements)(const DropElements&, Allocator&) = nullptr;  // on a GPU, torch's own is fast
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace gpu {
extern const Kernels kKernels;
}

}  // namespace fastfagcn

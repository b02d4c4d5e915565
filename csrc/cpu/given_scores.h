// The passes over nodes that come before a gather whose scores are given. Each is shared among the threads of
// a parallel region.
#pragma once
#include "cpu/tile.h"
#include "gates.h"

namespace fastfagcn {
namespace {

// Adds one tile's share to the lanes whose sums are G.S and G.out, for `count` targets from `first` on.
template <class T, class AnyTile>
FF_NOINLINE void dot_targets(const AnyTile tile, const Aggregate& call, int64_t first, int count,
                             Vec<T>* with_slopes, Vec<T>* with_out) {
  const T* grads = tile.within(call.gathered);
  const Acc<T>* outs = tile.template within<Acc<T>>(call.saved_out);
  const Kept<T>* slopes = tile.template within<Kept<T>>(call.slopes);
  for (int node = 0; node < count; ++node) {
    const int64_t at = tile.offset(first + node);
    Vec<T> grad[AnyTile::K];
    FF_UNROLLED(k, AnyTile::K) grad[k] = tile.get(grads + at, k);
    const auto add = [&](Vec<T>* lanes, const auto* matrix) FF_INLINED {
      Vec<T> other[AnyTile::K];
      FF_UNROLLED(k, AnyTile::K) other[k] = tile.get(matrix + at, k);
      FF_UNROLLED(head, AnyTile::kHeads) {
        const Vec<T> dot = tile.dot(lanes_of(grad), lanes_of(other), head);
        lanes[head] = tile.slot() ? lanes[head] + dot : dot;
      }
    };
    if (slopes) add(with_slopes + node * AnyTile::kHeads, slopes);
    if (outs) add(with_out + node * AnyTile::kHeads, outs);
  }
}

// The gradient of the targets' scores, and the softmax's terms for the backward pass. It reads the matrices
// as rows of one tile of heads each.
template <class T>
void differentiate_targets(const Aggregate& call) {
  using A = Acc<T>;
  constexpr int kNodes = 96;  // a multiple of the heads in any tile, and of the lanes
  const int64_t total = int64_t{call.adjacency.columns} * call.heads;
  const auto* saved = static_cast<const SoftmaxTerm<A>*>(call.saved_softmax_terms);
  Walk as_rows = call;
  as_rows.heads = heads_in_a_tile<T>(call);
  Vec<T> lanes[2][kNodes] = {};
  A dots[2][kNodes];
#pragma omp for schedule(static)
  for (int64_t first = 0; first < total; first += kNodes) {
    const int count = int(smaller<int64_t>(kNodes, total - first));
    each_tile_of_heads<T>(as_rows, 0, [&](auto tile) {
      dot_targets<T>(tile, call, first / as_rows.heads, count / as_rows.heads, lanes[0], lanes[1]);
    });
    for (int which = 0; which < (saved ? 2 : 1); ++which)
      for (int node = 0; node < count; node += kLanes<T>)
        store(dots[which] + node, sum_each<A>(lanes[which] + node));
    __builtin_memcpy(static_cast<A*>(call.grad_column_scores) + first, dots[0], count * sizeof(A));
    if (!saved) continue;
    for (int node = 0; node < count; ++node) {
      const SoftmaxTerm<A> term = saved[first + node];
      static_cast<NodeTerm<A>*>(call.column_terms)[first + node].scale *= term.factor;
      static_cast<SoftmaxTerm<A>*>(call.softmax_terms)[first + node] = {term.peak,
                                                                        term.factor * dots[1][node]};
    }
  }
}

template <class A>
void pair_with_scales(const void* all_scores, const double* scales, int64_t nodes, int heads,
                      void* all_terms) {
  const A* __restrict scores = static_cast<const A*>(all_scores);
  NodeTerm<A>* __restrict terms = static_cast<NodeTerm<A>*>(all_terms);
  constexpr int W = kLanes<A>, kNodes = 64;
  const auto lanes = lane_numbers<Vec<A>>(), in_turn = lanes / 2 + lanes % 2 * W;
#pragma omp for schedule(static) nowait
  for (int64_t first = 0; first < nodes; first += kNodes) {
    const int64_t last = smaller(first + kNodes, nodes);
    for (int64_t node = first; node < last; ++node) {
      const A scale = scales ? A(scales[node]) : 1;
      int64_t at = node * heads;
      // Whole vectors, whose excess the next nodes overwrite, as long as those are this thread's.
      for (; heads > 1 && at < (node + 1) * heads && at + W <= last * heads; at += W / 2)
        write(terms + at, shuffle(scores ? load(scores + at) : Vec<A>{}, splat(scale), in_turn));
      for (; at < (node + 1) * heads; ++at) terms[at] = {scores ? scores[at] : 0, scale};
    }
  }
}

// The largest exponent of each row's softmax, with a head in each lane.
template <class A>
void find_peaks(const Aggregate& call) {
  using V = Vec<A>;
  constexpr int W = kLanes<A>;
  const Adjacency adjacency = call.adjacency;
  const int64_t heads = call.heads;
  const A negative_slope = A(call.negative_slope);
  const auto *row_scores = static_cast<const A*>(call.row_scores),
             *column_scores = static_cast<const A*>(call.column_scores),
             *edge_scores = static_cast<const A*>(call.edge_scores);
  auto* terms = static_cast<SoftmaxTerm<A>*>(call.softmax_terms);
  const Tail<A> tail(heads % W);
#pragma omp for schedule(dynamic, 512) nowait
  for (int64_t row = 0; row < adjacency.rows; ++row)
    for (int64_t head = 0; head < heads; head += W) {
      const auto of = [&](const A* scores, int64_t index, int64_t count) FF_INLINED {
        const A* from = scores + index * heads + head;
        return head + W <= heads ? load(from) : tail.load(from, scores + count * heads);
      };
      const V own = row_scores ? of(row_scores, row, adjacency.rows) : V{};
      V peak = splat(kLowestPeak<A>);
      for (int e = adjacency.offsets[row], end = adjacency.offsets[row + 1]; e < end; ++e) {
        V z = own;
        if (column_scores) z += of(column_scores, adjacency.neighbors[e], adjacency.columns);
        if (edge_scores) z += of(edge_scores, adjacency.edge_ids[e], adjacency.edges);
        z = leaky_relu(z, negative_slope);
        peak = z > peak ? z : peak;
      }
      for (int lane = 0; lane < smaller<int64_t>(W, heads - head); ++lane)
        terms[row * heads + head + lane].peak = peak[lane];
    }
}

template <class T>
void prepare_given_scores(const Aggregate& call) {
  using A = Acc<T>;
  pair_with_scales<A>(call.row_scores, call.row_scale, call.adjacency.rows, call.heads, call.row_terms);
  pair_with_scales<A>(call.column_scores, call.column_scale, call.adjacency.columns, call.heads,
                      call.column_terms);
  if (call.softmax_terms && !call.backward) find_peaks<A>(call);
#pragma omp barrier
  if (call.backward) differentiate_targets<T>(call);
}

}  // namespace
}  // namespace fastfagcn

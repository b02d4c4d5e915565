// The passes that only a gather with given scores needs.
#pragma once
#include "cuda/node_passes.cuh"

namespace fastfagcn {
namespace {

// The largest exponent of each row's softmax. A hub's chunks leave theirs for `merge_peaks`.
template <class A>
__global__ void __launch_bounds__(kThreads) find_peaks(const Gather gather) {
  const Aggregate& call = gather.call;
  const RowLayout& layout = gather.layout;
  Plane<true> plane;
  const int64_t index = plane.split(call, layout.group_index(), gather.num_items);
  const Item item = item_or_none(call.adjacency, index, gather.num_items);
  const int row = plane.of_row(call, item.row);
  const A own_score = term_or_unit<A>(call.row_terms, row).score;
  A peak = kLowestPeak<A>;
  for (EdgeReader reader(call, layout, item, call.edge_scores); reader.warp_has_more();) {
    const Edge edge = reader.next();
    const A z = EdgeGate<A, true>(call, plane, row, edge).score(own_score);
    if (edge.column >= 0) peak = larger(peak, leaky_relu(z, A(call.negative_slope)));
  }
  for (int step = layout.group / 2; step > 0; step /= 2)
    peak = larger(peak, __shfl_xor_sync(kWarp, peak, step));
  if (row < 0 || layout.lane() != 0) return;
  if (index < call.adjacency.num_chunks) *gather.softmax_partial<A>(plane, index) = peak;
  else static_cast<SoftmaxTerm<A>*>(call.softmax_terms)[row].peak = peak;
}

// A thread takes one head of one hub.
template <class A>
__global__ void __launch_bounds__(kThreads) merge_peaks(const Gather gather) {
  const Aggregate& call = gather.call;
  Plane<true> plane;
  const int64_t index = plane.split(call, thread_index(), call.adjacency.num_hubs);
  if (index >= call.adjacency.num_hubs) return;
  const Item hub = call.adjacency.hubs[index];
  A peak = kLowestPeak<A>;
  for (int chunk = hub.begin; chunk < hub.end; ++chunk)
    peak = larger(peak, *gather.softmax_partial<A>(plane, chunk));
  static_cast<SoftmaxTerm<A>*>(call.softmax_terms)[plane.of_row(call, hub.row)].peak = peak;
}

// The gradient of the targets' scores, G.S, and the softmax's terms for the backward pass, from D = G.out.
template <class T>
__global__ void __launch_bounds__(kThreads) differentiate_targets(const Gather gather) {
  using A = Acc<T>;
  const Aggregate& call = gather.call;
  const RowLayout& layout = gather.layout;
  const int64_t row = layout.group_index() < gather.num_columns ? layout.group_index() : -1;
  A with_slopes = 0, with_out = 0;
  for (int vector = layout.lane(); vector < layout.vectors; vector += layout.group) {
    const Channels<T> grad = layout.load<T, false>(call.gathered, row, vector);
    if (call.slopes) with_slopes += grad.dot(layout.load_kept<T>(call.slopes, row, vector));
    if (call.saved_out) with_out += grad.dot(layout.load_sums<T>(call.saved_out, row, vector));
  }
  with_slopes = layout.sum_within_group(with_slopes), with_out = layout.sum_within_group(with_out);
  if (row < 0 || layout.lane() != 0) return;
  static_cast<A*>(call.grad_column_scores)[row] = with_slopes;
  if (!call.softmax_terms) return;
  const SoftmaxTerm<A> saved = static_cast<const SoftmaxTerm<A>*>(call.saved_softmax_terms)[row];
  static_cast<NodeTerm<A>*>(call.column_terms)[row].scale *= saved.factor;
  static_cast<SoftmaxTerm<A>*>(call.softmax_terms)[row] = {saved.peak, saved.factor * with_out};
}

// The gradient of the sources' scores, where a head is wider than a tile.
template <class A>
__global__ void __launch_bounds__(kThreads) sum_tiles(const Gather gather) {
  const int64_t row = thread_index();
  if (row >= gather.num_rows) return;
  A total = 0;
  for (int tile = 0; tile < gather.layout.tiles; ++tile) total += gather.row_gradient<A>(0, tile, row);
  static_cast<A*>(gather.call.grad_row_scores)[row] = total;
}

}  // namespace
}  // namespace fastfagcn

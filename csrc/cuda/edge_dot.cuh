// One dot product for each edge.
#pragma once
#include "cuda/edges.cuh"

namespace fastfagcn {
namespace {

template <class T>
__global__ void __launch_bounds__(kThreads, 6)
    dot_edges(const EdgeDot call, const RowLayout layout, int64_t num_items, Acc<T> survivor) {
  using A = Acc<T>;
  const Item item = item_or_none(call.adjacency, layout.group_index(), num_items);
  const NodeTerm<A> own = term_or_unit<A>(call.row_terms, item.row);
  for (EdgeReader reader(call, layout, item, true); reader.warp_has_more();) {
    const Edge edge = reader.next();
    const NodeTerm<A> other = term_or_unit<A>(call.column_terms, edge.column);
    A product = 0;
    for (unsigned live = live_lanes(layout, edge); __any_sync(kWarp, live);) {
      int lanes[kRowsInFlight], columns[kRowsInFlight];
      A sums[kRowsInFlight] = {};
      FF_UNROLLED(u, kRowsInFlight) {
        lanes[u] = take_lane(live);
        columns[u] = __shfl_sync(kWarp, edge.column, lanes[u]);
      }
#pragma unroll 1
      for (int vector = layout.lane(); lanes[0] >= 0 && vector < layout.vectors; vector += layout.group) {
        uint4 rows[kRowsInFlight];
        FF_UNROLLED(u, kRowsInFlight)
          rows[u] = layout.fetch<T, false>(call.gathered, lanes[u] >= 0 ? columns[u] : -1, vector);
        const Channels<T> left = layout.load<T, false>(call.left, item.row, vector);
        FF_UNROLLED(u, kRowsInFlight) sums[u] += left.dot(unpack<T>(rows[u]));
      }
      FF_UNROLLED(u, kRowsInFlight) {
        const A sum = layout.sum_within_group(sums[u]);
        if (lanes[u] == int(threadIdx.x & 31)) product = sum;
      }
    }
    if (call.row_terms) product *= own.scale * other.scale * tanh_of(own.score + other.score);
    if (edge.column >= 0) static_cast<A*>(call.out)[edge.id] = survivor * product;
  }
}

template <class T>
void edge_dot(const EdgeDot& call) {
  const RowLayout layout(call.width, kPerLane<T>, 32, {call.gathered, call.left});
  const int64_t num_items = call.adjacency.num_items();
  launch(dot_edges<T>, num_items * layout.group, 1, call.executor, call, layout, num_items,
         Acc<T>(survivor_scale(call.dropout)));
}

}  // namespace
}  // namespace fastfagcn

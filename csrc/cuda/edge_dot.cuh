// One dot product for each edge.
#pragma once
#include "cuda/edge_gates.cuh"

namespace fastfagcn {
namespace {

// With `adds`, an earlier plane has written the results already.
template <class T, bool kGeneral>
__device__ __forceinline__ void dot_item(const EdgeDot& call, const RowLayout& layout, Item item,
                                         Plane<kGeneral> plane, Acc<T> survivor, bool adds) {
  using A = Acc<T>;
  const int row = plane.of_row(call, item.row);
  const NodeTerm<A> own = term_or_unit<A>(call.row_terms, row);
  const Dropout dropout(call);
  for (EdgeReader reader(call, layout, item, true); reader.warp_has_more();) {
    const Edge edge = reader.next();
    const bool is_live = edge.column >= 0 && plane.keeps(call, dropout, edge);
    EdgeGate<A, kGeneral> gate(call, plane, row, edge);
    A product = 0;
    for (unsigned live = live_lanes(layout, is_live); __any_sync(kWarp, live);) {
      int lanes[kRowsInFlight], columns[kRowsInFlight];
      A sums[kRowsInFlight] = {};
      FF_UNROLLED(u, kRowsInFlight) {
        lanes[u] = take_lane(live);
        columns[u] = __shfl_sync(kWarp, plane.of_column(call, edge.column), lanes[u]);
      }
#pragma unroll 1
      for (int vector = layout.lane(); lanes[0] >= 0 && vector < layout.vectors; vector += layout.group) {
        uint4 rows[kRowsInFlight];
        FF_UNROLLED(u, kRowsInFlight)
          rows[u] = layout.fetch<T, false>(call.gathered, lanes[u] >= 0 ? columns[u] : -1, vector);
        const Channels<T> left = layout.load<T, false>(call.left, row, vector);
        FF_UNROLLED(u, kRowsInFlight) sums[u] += left.dot(unpack<T>(rows[u]));
      }
      FF_UNROLLED(u, kRowsInFlight) {
        const A sum = layout.sum_within_group(sums[u]);
        if (lanes[u] == int(threadIdx.x & 31)) product = sum;
      }
    }
    if (edge.column < 0) continue;
    gate.apply(call, own.score, call.gate_kind != GateKind::kNone);
    product *= survivor * own.scale * gate.other.scale;
    A* const out = static_cast<A*>(call.out);
    if (kGeneral && call.of_slopes) {
      product *= reader.weight_of<A>(edge);
      out[int64_t{edge.id} * call.heads + plane.head] =
          gate.slope * (call.softmax_terms ? product - gate.dot : product);
    } else if (is_live) {
      out[edge.id] = adds ? out[edge.id] + gate.value * product : gate.value * product;
    }
  }
}

// Each head has a group of its own if it has results of its own. Otherwise one group adds the planes in
// order.
template <class T, bool kGeneral>
__global__ void __launch_bounds__(kThreads, kGeneral ? 4 : 6)
    dot_edges(const EdgeDot call, const RowLayout layout, int64_t num_items, Acc<T> survivor) {
  Plane<kGeneral> plane;
  const bool sums_planes = kGeneral && !call.of_slopes;
  const int64_t index =
      sums_planes ? layout.group_index() : plane.split(call, layout.group_index(), num_items);
  const Item item = item_or_none(call.adjacency, index, num_items);
  for (int turn = 0; turn < (sums_planes ? call.batch * call.heads : 1); ++turn) {
    if (sums_planes) plane = {turn / call.heads, turn % call.heads};
    dot_item<T>(call, layout, item, plane, survivor, turn > 0);
  }
}

template <class T>
void edge_dot(const EdgeDot& call) {
  const RowLayout layout(call.width, kPerLane<T>, 32, {call.gathered, call.left});
  const int64_t num_items = call.adjacency.num_items(),
                groups = num_items * (call.of_slopes ? call.heads : 1);
  launch(is_general(call) || call.of_slopes ? dot_edges<T, true> : dot_edges<T, false>, groups * layout.group,
         1, call.executor, call, layout, num_items, Acc<T>(survivor_scale(call.dropout)));
}

}  // namespace
}  // namespace fastfagcn

// The gather with two accumulators, forward and backward.
#pragma once
#include "cuda/given_scores.cuh"

namespace fastfagcn {
namespace {

template <class T>
struct Sums {
  Channels<T> values, slopes;
  Acc<T> bare_values, bare_slopes;  // of the softmax, without weights or dropout: t, and t' (backward: t' D)
};

template <class T, bool kGeneral>
__device__ __forceinline__ Acc<T>* partial_of(const Gather& gather, Plane<kGeneral> plane, int64_t chunk,
                                              int which, int vector) {
  chunk = plane.row(gather.call, chunk, gather.call.adjacency.num_chunks);
  return static_cast<Acc<T>*>(gather.partials) +
         ((chunk * 2 + which) * gather.layout.vectors + vector) * kPerLane<T>;
}

// Writes a row's results. The whole warp must call it; groups that have no row pass a negative one.
template <class T, Pass kPass, bool kGeneral>
__device__ __forceinline__ void finish_row(const Gather& gather, Plane<kGeneral> plane, int node,
                                           Acc<T> row_scale, const Sums<T>& sums) {
  using A = Acc<T>;
  const Aggregate& call = gather.call;
  const RowLayout& layout = gather.layout;
  const int vector = layout.vector_in_tile();
  const int row = plane.of_row(call, node);
  const bool is_softmax = kGeneral && call.gate_kind == GateKind::kSoftmax;
  const bool writes_scalars = row >= 0 && layout.lane() == 0;
  const A factor = is_softmax && kPass != Pass::kBackward ? inverse_or_zero(sums.bare_values) : 1;
  const A scale = A(gather.survivor) * row_scale * factor;
  const A eps = call.eps_tensor ? *static_cast<const A*>(call.eps_tensor) : A(call.eps);
  Channels<T> out = sums.values.times(scale);
  if constexpr (kPass == Pass::kBackward) {
    if (kGeneral && call.has_given_scores) {  // db = v.Q, less the sum of t' D under the softmax
      const A share = scale * sums.slopes.dot(layout.load<T>(call.x, row, vector));
      const A as_source = layout.sum_within_group(vector < layout.vectors ? share : A{0});
      if (writes_scalars)
        gather.row_gradient<A>(0, blockIdx.y, row) =
            is_softmax && blockIdx.y == 0 ? as_source - sums.bare_slopes : as_source;
      return layout.store(call.out, row, vector, out);
    }
    // da = G.S and db = x.Q, and with them dx = P + da g0 + db g1 if this tile is the whole row.
    const int target = plane.of_column(call, node < call.adjacency.columns ? node : -1);
    const uint4 x = layout.fetch<T>(call.x, row, vector),
                saved = kKeptAsIs<T> ? layout.fetch<T>(call.slopes, target, vector) : uint4{};
    const Channels<T> grad = layout.load<T, false>(call.gathered, target, vector);
    A as_target = grad.dot(unpack<T>(saved)), as_source = scale * sums.slopes.dot(unpack<T>(x));
    // Widened sums take twice the registers, so they are fetched only now that Q is spent.
    if (!kKeptAsIs<T>) as_target = grad.dot(layout.load_sums<T>(call.slopes, target, vector));
    A for_eps = call.x0 ? grad.dot(layout.load<T>(call.x0, target, vector)) : 0;
    Channels<T> for_x0 = grad.times(eps);
    if (call.earlier_grad_x0) for_x0.add(1, layout.load<T>(call.earlier_grad_x0, target, vector));
    if (call.grad_x0) layout.store(call.grad_x0, target, vector, for_x0);
    if (call.x0_is_x) out.add(1, for_x0);
    as_target = layout.sum_within_group(as_target);
    as_source = layout.sum_within_group(vector < layout.vectors ? as_source : A{0});
    if (call.x0) for_eps = layout.sum_within_group(for_eps);
    if (row < 0) return;
    if (layout.lane() < (call.x0 ? 3 : 2))
      gather.row_gradient<A>(layout.lane(), blockIdx.y, row) = layout.lane() == 0   ? as_target
                                                               : layout.lane() == 1 ? as_source
                                                                                    : for_eps;
    if (layout.tiles == 1) {
      out.add(as_target, layout.load_sums<T>(call.gate, 0, vector));
      out.add(as_source, layout.load_sums<T>(call.gate, 1, vector));
    } else if (!kKeptAsIs<T>) {
      return layout.store_kept(gather.partial_out, row, vector, out);
    }
  } else {
    if (row < 0) return;
    if (call.x0) out.add(eps, layout.load<T>(call.x0, row, vector));
    if (is_softmax && writes_scalars && blockIdx.y == 0)
      static_cast<SoftmaxTerm<A>*>(call.softmax_terms)[row].factor = factor;
    if (kGeneral && sizeof(T) == 2 && call.unrounded_out)
      layout.store_sums(call.unrounded_out, row, vector, out);
    if (kPass == Pass::kValuesAndSlopes) {
      Channels<T> slopes = sums.slopes.times(scale);
      // Before rounding, as da = G.(S - out sum t') is a small difference.
      if (is_softmax) slopes.add(-factor * sums.bare_slopes, out);
      layout.store_kept(call.slopes, row, vector, slopes);
    }
  }
  layout.store(call.out, row, vector, out);
}

// How many blocks must fit a multiprocessor, which caps the registers where they still do not spill.
template <class T, Pass kPass, bool kGeneral>
constexpr int kResidentBlocks = sizeof(T) != 4           ? 6 - 2 * kGeneral
                                : kGeneral               ? 6
                                : kPass == Pass::kValues ? 9
                                                         : 8;

// A group sums one item. Whole rows go straight to the outputs; a hub's chunks leave partial sums.
template <class T, Pass kPass, bool kGeneral>
__global__ void __launch_bounds__(kThreads, (kResidentBlocks<T, kPass, kGeneral>))
    gather_rows(const Gather gather) {
  using A = Acc<T>;
  constexpr bool kSlopes = kPass != Pass::kValues;
  const Aggregate& call = gather.call;
  const RowLayout& layout = gather.layout;
  Plane<kGeneral> plane;
  const int64_t index = plane.split(call, layout.group_index(), gather.num_items);
  const Item item = item_or_none(call.adjacency, index, gather.num_items);
  const int own_row = plane.of_row(call, item.row);
  const NodeTerm<A> own = term_or_unit<A>(call.row_terms, own_row);
  const bool is_softmax = kGeneral && call.gate_kind == GateKind::kSoftmax;
  // Lanes past the row's end fetch its last vector again, which costs no traffic and saves a branch.
  const int vector = layout.vector_in_tile();
  const uint4* features = (gather.repacked ? gather.repacked : static_cast<const uint4*>(call.gathered)) +
                          smaller(vector, layout.vectors - 1);
  const RowLoader load_row(call.streamed);
  Sums<T> sums = {};
  const Dropout dropout(call);
  for (EdgeReader reader(call, layout, item, weighs_by_id(call) || (kGeneral && call.edge_scores));
       reader.warp_has_more();) {
    Edge edge = reader.next();
    const bool is_kept = plane.keeps(call, dropout, edge);
    if (!is_kept && !is_softmax) edge.column = -1;  // only a denominator counts a dropped edge
    EdgeGate<A, kGeneral> gate(call, plane, own_row, edge);
    const A weight = edge.column >= 0 ? reader.weight_of<A>(edge) : A{1};
    A value = 0, slope = 0;
    bool weighed = false;
    const auto weigh = [&] {
      gate.apply(call, own.score, kSlopes || call.gate_kind != GateKind::kNone);
      value = gate.other.scale * weight * gate.value;
      slope = gate.other.scale * weight * gate.slope;
      if (is_softmax && edge.column >= 0)
        sums.bare_values += gate.value, sums.bare_slopes += gate.slope * gate.dot;
      weighed = true;
    };
    for (unsigned live = live_lanes(layout, edge.column >= 0 && (is_kept || !is_softmax));
         __any_sync(kWarp, live);) {
      int lanes[kRowsInFlight];
      uint4 rows[kRowsInFlight];
      FF_UNROLLED(u, kRowsInFlight) {
        lanes[u] = take_lane(live);
        const unsigned column = __shfl_sync(kWarp, plane.of_column(call, edge.column), lanes[u]);
        rows[u] = lanes[u] >= 0 ? load_row(features + uint64_t{column} * unsigned(layout.vectors)) : uint4{};
      }
      if (!weighed) weigh();  // only now, so that the node terms and the first rows travel together
      FF_UNROLLED(u, kRowsInFlight) {
        A edge_value = __shfl_sync(kWarp, value, lanes[u]), edge_slope = 0;
        if (kSlopes) edge_slope = __shfl_sync(kWarp, slope, lanes[u]);
        if (lanes[u] < 0) edge_value = edge_slope = 0;
        const Channels<T> row = unpack<T>(rows[u]);
        sums.values.add(edge_value, row);
        if (kSlopes) sums.slopes.add(edge_slope, row);
      }
    }
    if (is_softmax && !weighed) weigh();
  }
  const bool is_chunk = index < call.adjacency.num_chunks;
  if (is_softmax) {
    sums.bare_values = layout.sum_within_group(sums.bare_values);
    sums.bare_slopes = layout.sum_within_group(sums.bare_slopes);
    if (is_chunk && vector == 0) {
      A* partial = gather.softmax_partial<A>(plane, index);
      partial[0] = sums.bare_values, partial[1] = sums.bare_slopes;
    }
  }
  if (is_chunk && vector < layout.vectors) {
    RowLayout::store_wide(partial_of<T>(gather, plane, index, 0, vector), sums.values);
    if (kSlopes) RowLayout::store_wide(partial_of<T>(gather, plane, index, 1, vector), sums.slopes);
  }
  finish_row<T, kPass>(gather, plane, is_chunk ? -1 : item.row, own.scale, sums);
}

// A warp adds one hub's partial sums, in a fixed order.
template <class T, Pass kPass, bool kGeneral>
__global__ void __launch_bounds__(kThreads) merge_hubs(const Gather gather) {
  const RowLayout& layout = gather.layout;
  Plane<kGeneral> plane;
  const int64_t index = plane.split(gather.call, thread_index() / 32, gather.call.adjacency.num_hubs);
  if (index >= gather.call.adjacency.num_hubs) return;
  const Item hub = gather.call.adjacency.hubs[index];
  const int vector = layout.vector_in_tile(), group_in_warp = (threadIdx.x & 31) >> layout.group_shift;
  Sums<T> sums = {};
  if (vector < layout.vectors) {
#pragma unroll 4
    for (int chunk = hub.begin + group_in_warp; chunk < hub.end; chunk += 32 >> layout.group_shift) {
      sums.values.add(1, RowLayout::load_wide<T>(partial_of<T>(gather, plane, chunk, 0, vector)));
      if (kPass != Pass::kValues)
        sums.slopes.add(1, RowLayout::load_wide<T>(partial_of<T>(gather, plane, chunk, 1, vector)));
    }
  }
  FF_UNROLLED(k, kPerLane<T>) {
    sums.values[k] = layout.sum_across_groups(sums.values[k]);
    if (kPass != Pass::kValues) sums.slopes[k] = layout.sum_across_groups(sums.slopes[k]);
  }
  if (kGeneral && gather.call.gate_kind == GateKind::kSoftmax) {
    for (int chunk = hub.begin + (threadIdx.x & 31); chunk < hub.end; chunk += 32) {
      const Acc<T>* partial = gather.softmax_partial<Acc<T>>(plane, chunk);
      sums.bare_values += partial[0], sums.bare_slopes += partial[1];
    }
    sums.bare_values = layout.sum_across_groups(layout.sum_within_group(sums.bare_values));
    sums.bare_slopes = layout.sum_across_groups(layout.sum_within_group(sums.bare_slopes));
  }
  const int node = group_in_warp == 0 ? hub.row : -1;
  const Acc<T> scale = term_or_unit<Acc<T>>(gather.call.row_terms, plane.of_row(gather.call, node)).scale;
  finish_row<T, kPass>(gather, plane, node, scale, sums);
}

}  // namespace
}  // namespace fastfagcn

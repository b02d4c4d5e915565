// The gather with two accumulators, forward and backward.
#pragma once
#include "cuda/node_passes.cuh"

namespace fastfagcn {
namespace {

template <class T>
struct Sums {
  Channels<T> values, slopes;
};

template <class T>
__device__ __forceinline__ Acc<T>* partial_of(const Gather& gather, int64_t chunk, int which, int vector) {
  return static_cast<Acc<T>*>(gather.partials) +
         ((chunk * 2 + which) * gather.layout.vectors + vector) * kPerLane<T>;
}

// Writes a row's results. The whole warp must call it; groups that have no row pass a negative one.
template <class T, Pass kPass>
__device__ __forceinline__ void finish_row(const Gather& gather, int row, Acc<T> row_scale,
                                           const Sums<T>& sums) {
  using A = Acc<T>;
  const Aggregate& call = gather.call;
  const RowLayout& layout = gather.layout;
  const int vector = layout.vector_in_tile();
  const A scale = A(gather.survivor) * row_scale;
  const A eps = call.eps_tensor ? *static_cast<const A*>(call.eps_tensor) : A(call.eps);
  Channels<T> out = sums.values.times(scale);
  if constexpr (kPass == Pass::kBackward) {
    // da = G.S and db = x.Q, and with them dx = P + da g0 + db g1 if this tile is the whole row.
    const int target = row < call.adjacency.columns ? row : -1;
    const uint4 x = layout.fetch<T>(call.x, row, vector);
    const Channels<T> saved = layout.load_kept<T>(call.slopes, target, vector);
    const Channels<T> grad = layout.load<T, false>(call.gathered, target, vector);
    A as_target = grad.dot(saved), as_source = scale * sums.slopes.dot(unpack<T>(x));
    A for_eps = call.x0 ? grad.dot(layout.load<T>(call.x0, target, vector)) : 0;
    if (call.grad_x0) layout.store(call.grad_x0, target, vector, grad.times(eps));
    as_target = layout.sum_within_group(as_target);
    as_source = layout.sum_within_group(vector < layout.vectors ? as_source : A{0});
    if (call.x0) for_eps = layout.sum_within_group(for_eps);
    if (row < 0) return;
    if (layout.lane() < (call.x0 ? 3 : 2))
      gather.row_gradient<A>(layout.lane(), blockIdx.y, row) = layout.lane() == 0   ? as_target
                                                               : layout.lane() == 1 ? as_source
                                                                                    : for_eps;
    if (layout.tiles > 1) return layout.store_kept(gather.partial_out, row, vector, out);
    out.add(as_target, layout.load_sums<T>(call.gate, 0, vector));
    out.add(as_source, layout.load_sums<T>(call.gate, 1, vector));
  } else {
    if (row < 0) return;
    if (call.x0) out.add(eps, layout.load<T>(call.x0, row, vector));
    if (kPass == Pass::kValuesAndSlopes)
      layout.store_kept(call.slopes, row, vector, sums.slopes.times(scale));
  }
  layout.store(call.out, row, vector, out);
}

// A group sums one item. Whole rows go straight to the outputs; a hub's chunks leave partial sums.
template <class T, Pass kPass>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 8 : 6) gather_rows(const Gather gather) {
  using A = Acc<T>;
  constexpr bool kSlopes = kPass != Pass::kValues;
  const Aggregate& call = gather.call;
  const RowLayout& layout = gather.layout;
  const int64_t index = layout.group_index();
  const Item item = item_or_none(call.adjacency, index, gather.num_items);
  const NodeTerm<A> own = term_or_unit<A>(call.row_terms, item.row);
  // Lanes past the row's end fetch its last vector again, which costs no traffic and saves a branch.
  const int vector = layout.vector_in_tile();
  const uint4* features = (gather.repacked ? gather.repacked : static_cast<const uint4*>(call.gathered)) +
                          smaller(vector, layout.vectors - 1);
  const RowLoader load_row(call.streamed);
  Sums<T> sums = {};
  for (EdgeReader reader(call, layout, item, call.weights); reader.warp_has_more();) {
    const Edge edge = reader.next();
    const NodeTerm<A> other = term_or_unit<A>(call.column_terms, edge.column);
    const A weight =
        call.weights && edge.column >= 0 ? __ldg(static_cast<const A*>(call.weights) + edge.id) : A{1};
    A value = 0, slope = 0;
    bool weighed = false;
    for (unsigned live = live_lanes(layout, edge); __any_sync(kWarp, live);) {
      int lanes[kRowsInFlight];
      uint4 rows[kRowsInFlight];
      FF_UNROLLED(u, kRowsInFlight) {
        lanes[u] = take_lane(live);
        const unsigned column = __shfl_sync(kWarp, edge.column, lanes[u]);
        rows[u] = lanes[u] >= 0 ? load_row(features + uint64_t{column} * unsigned(layout.vectors)) : uint4{};
      }
      if (!weighed) {  // only now, so that the node terms and the first rows travel together
        const A t = kSlopes || call.gate ? tanh_of(own.score + other.score) : A{1};
        value = other.scale * weight * t;
        slope = other.scale * weight * (1 - t * t);
        weighed = true;
      }
      FF_UNROLLED(u, kRowsInFlight) {
        A edge_value = __shfl_sync(kWarp, value, lanes[u]), edge_slope = 0;
        if (kSlopes) edge_slope = __shfl_sync(kWarp, slope, lanes[u]);
        if (lanes[u] < 0) edge_value = edge_slope = 0;
        const Channels<T> row = unpack<T>(rows[u]);
        sums.values.add(edge_value, row);
        if (kSlopes) sums.slopes.add(edge_slope, row);
      }
    }
  }
  const bool is_chunk = index < call.adjacency.num_chunks;
  if (is_chunk && vector < layout.vectors) {
    RowLayout::store_wide(partial_of<T>(gather, index, 0, vector), sums.values);
    if (kSlopes) RowLayout::store_wide(partial_of<T>(gather, index, 1, vector), sums.slopes);
  }
  finish_row<T, kPass>(gather, is_chunk ? -1 : item.row, own.scale, sums);
}

// A warp adds one hub's partial sums, in a fixed order.
template <class T, Pass kPass>
__global__ void __launch_bounds__(kThreads) merge_hubs(const Gather gather) {
  const RowLayout& layout = gather.layout;
  const int64_t index = thread_index() / 32;
  if (index >= gather.call.adjacency.num_hubs) return;
  const Item hub = gather.call.adjacency.hubs[index];
  const int vector = layout.vector_in_tile(), group_in_warp = (threadIdx.x & 31) >> layout.group_shift;
  Sums<T> sums = {};
  if (vector < layout.vectors) {
#pragma unroll 4
    for (int chunk = hub.begin + group_in_warp; chunk < hub.end; chunk += 32 >> layout.group_shift) {
      sums.values.add(1, RowLayout::load_wide<T>(partial_of<T>(gather, chunk, 0, vector)));
      if (kPass != Pass::kValues)
        sums.slopes.add(1, RowLayout::load_wide<T>(partial_of<T>(gather, chunk, 1, vector)));
    }
  }
  FF_UNROLLED(k, kPerLane<T>) {
    sums.values[k] = layout.sum_across_groups(sums.values[k]);
    if (kPass != Pass::kValues) sums.slopes[k] = layout.sum_across_groups(sums.slopes[k]);
  }
  const int row = group_in_warp == 0 ? hub.row : -1;
  finish_row<T, kPass>(gather, row, term_or_unit<Acc<T>>(gather.call.row_terms, row).scale, sums);
}

template <class T, Pass kPass>
void launch_gather(const Gather& gather) {
  const RowLayout& layout = gather.layout;
  launch(gather_rows<T, kPass>, gather.num_items * layout.group, layout.tiles, gather.call.executor, gather);
  launch(merge_hubs<T, kPass>, gather.call.adjacency.num_hubs * int64_t{32}, layout.tiles,
         gather.call.executor, gather);
}

template <class T>
void aggregate(const Aggregate& call, Allocator& allocator) {
  using A = Acc<T>;
  const Adjacency& adjacency = call.adjacency;
  const RowLayout layout(call.width, kPerLane<T>, call.tile_bytes / 16,
                         {call.gathered, call.gate, call.x0, call.out, call.slopes, call.x, call.grad_x0});
  // Few enough warps to be resident together on a large GPU, each with enough rows that its sums stay small
  // beside the features.
  const int64_t warps = ceil_div(int64_t{adjacency.rows} * layout.group, 32 * kRowsInFlight);
  const int parts = int(smaller<int64_t>(warps <= 512 ? warps : larger<int64_t>(512, warps / 4),
                                         larger(2048 / layout.tiles, 1)));
  const int parameters = 2 * call.width + 2;
  Arena arena;
  const size_t repacked =
      arena.reserve(layout.aligned ? 0 : size_t(adjacency.columns) * layout.vectors * sizeof(uint4));
  const size_t partials =
      arena.reserve(size_t(adjacency.num_chunks) * 2 * layout.vectors * sizeof(Channels<T>));
  const size_t row_gradients = arena.reserve(
      call.backward ? size_t(adjacency.rows) * layout.tiles * (call.x0 ? 3 : 2) * sizeof(A) : 0);
  const bool widens_out = call.backward && layout.tiles > 1 && !kKeptAsIs<T>;
  const size_t partial_out = arena.reserve(widens_out ? size_t(adjacency.rows) * call.width * sizeof(A) : 0);
  const size_t gate_sums = arena.reserve(call.backward ? size_t(parts) * parameters * sizeof(A) : 0);
  char* const memory = arena.bytes ? allocator.allocate(arena.bytes) : nullptr;
  const Gather gather = {call,
                         layout,
                         adjacency.num_items(),
                         survivor_scale(call.dropout),
                         layout.aligned ? nullptr : reinterpret_cast<uint4*>(memory + repacked),
                         memory + partials,
                         memory + row_gradients,
                         widens_out ? memory + partial_out : call.out,
                         memory + gate_sums,
                         parts};
  if (!layout.aligned || fills_terms(call)) {
    const int64_t groups = ceil_div(larger(adjacency.rows, adjacency.columns), kNodesPerGroup);
    launch(prepare_nodes<T>, groups * layout.group, 1, call.executor, gather);
  }
  if (!call.backward)
    return call.slopes ? launch_gather<T, Pass::kValuesAndSlopes>(gather)
                       : launch_gather<T, Pass::kValues>(gather);
  launch_gather<T, Pass::kBackward>(gather);
  launch(sum_gate_gradient<T>, parts * int64_t{32}, layout.tiles, call.executor, gather);
  launch(finish_gate_gradient<A>, parameters * int64_t{32}, 1, call.executor,
         static_cast<const A*>(gather.gate_sums), parts, parameters, static_cast<A*>(call.grad_parameters));
}

}  // namespace
}  // namespace fastfagcn

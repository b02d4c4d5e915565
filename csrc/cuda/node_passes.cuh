// The passes over nodes that come before and after a gather.
#pragma once
#include "cuda/edges.cuh"

namespace fastfagcn {
namespace {

// Everything that the kernels of one call need, passed by value.
struct Gather {
  Aggregate call;
  RowLayout layout;
  int64_t num_items;
  double survivor;
  uint4* repacked;      // the gathered matrix in the lanes' layout, if it is not aligned
  void* partials;       // (chunk, 2, vectors, channels of a lane)
  void* row_gradients;  // (planes, tiles, rows): as a target, as a source and, if x0 is given, for eps
  void* gate_sums;      // (2 width + 2, parts)
  int parts;

  template <class A>
  __device__ __forceinline__ A& row_gradient(int plane, int tile, int64_t row) const {
    return static_cast<A*>(row_gradients)[(int64_t{plane} * layout.tiles + tile) * call.adjacency.rows + row];
  }
};

constexpr int kNodesPerGroup = 4;

// Fills the node terms in the forward pass, and repacks the gathered matrix if need be.
template <class T>
__global__ void __launch_bounds__(kThreads) prepare_nodes(const Gather gather) {
  using A = Acc<T>;
  const Aggregate& call = gather.call;
  const Adjacency& adjacency = call.adjacency;
  const RowLayout& layout = gather.layout;
  const int64_t first = layout.group_index() * kNodesPerGroup;
  const bool scoring = !call.backward && call.gate;
  A as_target[kNodesPerGroup] = {}, as_source[kNodesPerGroup] = {};
  if (scoring || gather.repacked)
    for (int vector = layout.lane(); vector < layout.vectors; vector += layout.group) {
      Channels<T> rows[kNodesPerGroup] = {};
      FF_UNROLL for (int u = 0; u < kNodesPerGroup; ++u)
        if (first + u < adjacency.columns) rows[u] = layout.load<T, false>(call.gathered, first + u, vector);
      FF_UNROLL for (int u = 0; u < kNodesPerGroup; ++u)
        if (gather.repacked && first + u < adjacency.columns)
          gather.repacked[(first + u) * layout.vectors + vector] = pack(rows[u]);
      if (!scoring) continue;
      const Channels<T> target = layout.load_gate<T>(call.gate, 0, vector), source = layout.load_gate<T>(call.gate, 1, vector);
      FF_UNROLL for (int u = 0; u < kNodesPerGroup; ++u)
        as_target[u] += rows[u].dot(target), as_source[u] += rows[u].dot(source);
    }
  if (call.backward || !call.row_terms) return;
  A target = 0, source = 0;  // lane u writes node u
  if (scoring) FF_UNROLL for (int u = 0; u < kNodesPerGroup; ++u) {
    const A target_sum = layout.sum_within_group(as_target[u]), source_sum = layout.sum_within_group(as_source[u]);
    if (layout.lane() == u) target = target_sum, source = source_sum;
  }
  if (layout.lane() >= kNodesPerGroup) return;
  if (call.bias) target += *static_cast<const A*>(call.bias);
  const int64_t node = first + layout.lane();
  if (node < adjacency.rows)
    static_cast<NodeTerm<A>*>(call.row_terms)[node] = {target, adjacency.row_scale ? A(adjacency.row_scale[node]) : 1};
  if (node < adjacency.columns)
    static_cast<NodeTerm<A>*>(call.column_terms)[node] = {source, adjacency.column_scale ? A(adjacency.column_scale[node]) : 1};
}

// Each warp sums dg = [da, db]^T x over a fixed share of the nodes, so the visiting order changes no bit.
// For rows wider than a tile it also completes dx += da g0 + db g1.
template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 4 : 7) sum_gate_gradient(const Gather gather) {
  using A = Acc<T>;
  const Aggregate& call = gather.call;
  const RowLayout& layout = gather.layout;
  const int part = int(thread_index() / 32), vector = layout.vector_in_tile();
  if (part >= gather.parts) return;
  const int64_t groups = int64_t{gather.parts} * 32 >> layout.group_shift;
  const bool tiled = layout.tiles > 1;
  Channels<T> target_sum = {}, source_sum = {};
  A bias_sum = 0, eps_sum = 0;
  for (int64_t first = layout.group_index(); first < call.adjacency.rows; first += groups * kRowsInFlight) {
    Channels<T> x[kRowsInFlight] = {};
    A target[kRowsInFlight] = {}, source[kRowsInFlight] = {};
    FF_UNROLL for (int u = 0; u < kRowsInFlight; ++u)
      if (first + u * groups < call.adjacency.rows) x[u] = layout.load<T>(call.x, first + u * groups, vector);
#pragma unroll 1
    for (int tile = 0; tile < layout.tiles; ++tile) FF_UNROLL for (int u = 0; u < kRowsInFlight; ++u) {
      const int64_t row = first + u * groups;
      if (row >= call.adjacency.rows) continue;
      target[u] += gather.row_gradient<A>(0, tile, row);
      source[u] += gather.row_gradient<A>(1, tile, row);
      if (call.x0) eps_sum += gather.row_gradient<A>(2, tile, row);
    }
    FF_UNROLL for (int u = 0; u < kRowsInFlight; ++u) {
      target_sum.add(target[u], x[u]);
      source_sum.add(source[u], x[u]);
      bias_sum += target[u];
    }
    if (!tiled) continue;
    FF_UNROLL for (int u = 0; u < kRowsInFlight; ++u)
      if (first + u * groups < call.adjacency.rows) x[u] = layout.load<T>(call.out, first + u * groups, vector);
    FF_UNROLL for (int u = 0; u < kRowsInFlight; ++u) {
      x[u].add(target[u], layout.load_gate<T>(call.gate, 0, vector));
      x[u].add(source[u], layout.load_gate<T>(call.gate, 1, vector));
      if (first + u * groups < call.adjacency.rows) layout.store(call.out, first + u * groups, vector, x[u]);
    }
  }
  const auto sum_of = [&](int64_t parameter) -> A& { return static_cast<A*>(gather.gate_sums)[parameter * gather.parts + part]; };
  const bool writes = (threadIdx.x & 31) < layout.group && vector < layout.vectors;
  FF_EACH_CHANNEL {
    const A target = layout.sum_across_groups(target_sum[k]), source = layout.sum_across_groups(source_sum[k]);
    const int channel = layout.channel<T>(vector, k);
    if (writes && channel < layout.width) sum_of(channel) = target, sum_of(layout.width + channel) = source;
  }
  bias_sum = layout.sum_across_groups(bias_sum);
  eps_sum = layout.sum_across_groups(eps_sum);
  if (writes && vector == 0) sum_of(2 * layout.width) = bias_sum, sum_of(2 * layout.width + 1) = eps_sum;
}

// One warp adds up the parts of each parameter.
template <class A>
__global__ void __launch_bounds__(kThreads) finish_gate_gradient(const A* sums, int parts, int parameters, A* out) {
  const int64_t parameter = thread_index() / 32;
  if (parameter >= parameters) return;
  A total = 0;
#pragma unroll 16
  for (int part = threadIdx.x & 31; part < parts; part += 32) total += sums[parameter * parts + part];
  for (int step = 16; step > 0; step /= 2) total += __shfl_xor_sync(kWarp, total, step);
  if ((threadIdx.x & 31) == 0) out[parameter] = total;
}

}  // namespace
}  // namespace fastfagcn

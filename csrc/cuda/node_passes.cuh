// The passes over nodes that come before and after a gather.
#pragma once
#include "cuda/edge_gates.cuh"

namespace fastfagcn {
namespace {

// Everything that the kernels of one call need, passed by value.
struct Gather {
  Aggregate call;
  RowLayout layout;
  int64_t num_items;
  int num_rows, num_columns;  // of all slices and heads together
  double survivor;
  uint4* repacked;         // the gathered matrix in the lanes' layout, if it is not aligned
  void* partials;          // (batch, chunk, head, 2, vectors, channels of a lane)
  void* softmax_partials;  // (chunk, head, 2)
  // (kinds, tiles, rows). With a gate the kinds are the gradients as a target, as a source and, if x0 is
  // given, for eps. With given scores there is only that as a source.
  void* row_gradients;
  void* partial_out;  // Kept<T>: the gradient of rows of several tiles, before the gate's terms are added
  void* gate_sums;    // (2 width + 2, parts)
  int parts;

  template <class A>
  __device__ __forceinline__ A& row_gradient(int kind, int tile, int64_t row) const {
    return static_cast<A*>(row_gradients)[(int64_t{kind} * layout.tiles + tile) * num_rows + row];
  }

  template <class A, bool kGeneral>
  __device__ __forceinline__ A* softmax_partial(Plane<kGeneral> plane, int64_t chunk) const {
    return static_cast<A*>(softmax_partials) + 2 * plane.row(call, chunk, call.adjacency.num_chunks);
  }
};

constexpr int kNodesPerGroup = 4;

// Sums each of four values over a group, and gives lane l the total of value l % 4. Halving the values at
// each step takes a third of the shuffles that four separate sums would.
template <class A>
__device__ __forceinline__ A sum_four(const RowLayout& layout, const A (&values)[kNodesPerGroup]) {
  const auto halve = [](A low, A high, int bit) {
    const bool keeps_high = threadIdx.x & bit;
    return (keeps_high ? high : low) + __shfl_xor_sync(kWarp, keeps_high ? low : high, bit);
  };
  const A first_pair = halve(values[0], values[1], 1), second_pair = halve(values[2], values[3], 1);
  A total = halve(first_pair, second_pair, 2);
  for (int step = 4; step < layout.group; step *= 2) total += __shfl_xor_sync(kWarp, total, step);
  return total;
}

// Fills the node terms if the call asks for that, and repacks the gathered matrix if need be.
template <class T, bool kGeneral>
__global__ void __launch_bounds__(kThreads, kGeneral         ? 6
                                            : sizeof(T) == 4 ? 9
                                                             : 8) prepare_nodes(const Gather gather) {
  using A = Acc<T>;
  const Aggregate& call = gather.call;
  const Adjacency& adjacency = call.adjacency;
  const RowLayout& layout = gather.layout;
  const int64_t first = layout.group_index() * kNodesPerGroup, node = first + layout.lane();
  const bool scoring = !call.backward && call.gate;
  const bool writes = fills_terms(call) && layout.lane() < kNodesPerGroup;
  Plane<kGeneral> row_plane, column_plane;
  const int64_t column = column_plane.split(call, node, adjacency.columns);
  int64_t row = row_plane.split(call, node, adjacency.rows);
  if (scoring) row = column, row_plane = column_plane;  // a target is scored with the source that it also is
  const bool is_row = writes && row < adjacency.rows, is_column = writes && column < adjacency.columns;
  const double row_scale = is_row && call.row_scale ? call.row_scale[row] : 1;
  const double column_scale = is_column && call.column_scale ? call.column_scale[column] : 1;
  A as_target[kNodesPerGroup] = {}, as_source[kNodesPerGroup] = {};
#pragma unroll 1
  for (int vector = layout.lane(); vector < layout.vectors && (scoring || gather.repacked);
       vector += layout.group) {
    uint4 rows[kNodesPerGroup];
    FF_UNROLLED(u, kNodesPerGroup)
      rows[u] =
          layout.fetch<T, false>(call.gathered, first + u < gather.num_columns ? first + u : -1, vector);
    FF_UNROLLED(u, kNodesPerGroup)
      if (gather.repacked && first + u < gather.num_columns)
        gather.repacked[(first + u) * layout.vectors + vector] = rows[u];
    if (!scoring) continue;
    const Channels<T> target = layout.load_sums<T>(call.gate, 0, vector),
                      source = layout.load_sums<T>(call.gate, 1, vector);
    FF_UNROLLED(u, kNodesPerGroup)
      as_target[u] += unpack<T>(rows[u]).dot(target), as_source[u] += unpack<T>(rows[u]).dot(source);
  }
  A target = scoring ? sum_four(layout, as_target) : 0;
  A source = scoring ? sum_four(layout, as_source) : 0;
  if (call.bias) target += *static_cast<const A*>(call.bias);
  if (kGeneral && call.has_given_scores) {
    if (is_row && call.row_scores) target = static_cast<const A*>(call.row_scores)[node];
    if (is_column && call.column_scores) source = static_cast<const A*>(call.column_scores)[node];
  }
  if (is_row)
    static_cast<NodeTerm<A>*>(call.row_terms)[row_plane.row(call, row, adjacency.rows)] = {target,
                                                                                           A(row_scale)};
  if (is_column) static_cast<NodeTerm<A>*>(call.column_terms)[node] = {source, A(column_scale)};
}

// Each warp sums dg = [da, db]^T x over a fixed share of the nodes, so the visiting order changes no bit.
// For rows wider than a tile it also completes dx = P + da g0 + db g1.
template <class T, bool kTiled>
__global__ void __launch_bounds__(kThreads, 4) sum_gate_gradient(const Gather gather) {
  using A = Acc<T>;
  const Aggregate& call = gather.call;
  const RowLayout& layout = gather.layout;
  const int part = int(thread_index() / 32), vector = layout.vector_in_tile();
  if (part >= gather.parts) return;
  const int64_t groups = int64_t{gather.parts} * 32 >> layout.group_shift;
  constexpr bool kFetchesEarly = sizeof(T) > 2;  // 16-bit rows leave no registers for that
  Channels<T> target_sum = {}, source_sum = {};
  A bias_sum = 0, eps_sum = 0;
  const Channels<T> target_gate = layout.load_sums<T>(call.gate, 0, vector),
                    source_gate = layout.load_sums<T>(call.gate, 1, vector);
  for (int64_t first = layout.group_index(); __any_sync(kWarp, first < gather.num_rows);
       first += groups * kRowsInFlight) {
    int rows[kRowsInFlight];
    uint4 x[kRowsInFlight], grad_x[kRowsInFlight];
    A target[kRowsInFlight] = {}, source[kRowsInFlight] = {};
    FF_UNROLLED(u, kRowsInFlight) {
      rows[u] = first + u * groups < gather.num_rows ? int(first + u * groups) : -1;
      x[u] = layout.fetch<T>(call.x, rows[u], vector);
      grad_x[u] = layout.fetch<T>(call.out, kTiled && kFetchesEarly ? rows[u] : -1, vector);
    }
#pragma unroll 1
    for (int tile = kTiled ? layout.lane() : 0; tile < layout.tiles;
         tile += layout.group) {  // a tile to a lane
      A shares[kRowsInFlight][3];
      FF_UNROLLED(u, kRowsInFlight)
        FF_UNROLLED(kind, 3)
          shares[u][kind] =
              rows[u] >= 0 && (kind < 2 || call.x0) ? gather.row_gradient<A>(kind, tile, rows[u]) : 0;
      FF_UNROLLED(u, kRowsInFlight)
        target[u] += shares[u][0], source[u] += shares[u][1], eps_sum += shares[u][2];
    }
    FF_UNROLLED(u, kRowsInFlight) {
      if (kTiled)
        target[u] = layout.sum_within_group(target[u]), source[u] = layout.sum_within_group(source[u]);
      target_sum.add(target[u], unpack<T>(x[u]));
      source_sum.add(source[u], unpack<T>(x[u]));
      bias_sum += target[u];
      if (!kTiled) continue;
      Channels<T> grad =
          kFetchesEarly ? unpack<T>(grad_x[u]) : layout.load_kept<T>(gather.partial_out, rows[u], vector);
      grad.add(target[u], target_gate);
      grad.add(source[u], source_gate);
      layout.store(call.out, rows[u], vector, grad);
    }
  }
  const auto sum_of = [&](int64_t parameter) -> A& {
    return static_cast<A*>(gather.gate_sums)[parameter * gather.parts + part];
  };
  const bool writes = (threadIdx.x & 31) < layout.group && vector < layout.vectors;
  FF_UNROLLED(k, kPerLane<T>) {
    const A target = layout.sum_across_groups(target_sum[k]),
            source = layout.sum_across_groups(source_sum[k]);
    const int channel = layout.channel<T>(vector, k);
    if (writes && channel < layout.width) sum_of(channel) = target, sum_of(layout.width + channel) = source;
  }
  bias_sum = layout.sum_across_groups(bias_sum);
  eps_sum = layout.sum_across_groups(kTiled ? layout.sum_within_group(eps_sum) : eps_sum);
  if (writes && vector == 0) sum_of(2 * layout.width) = bias_sum, sum_of(2 * layout.width + 1) = eps_sum;
}

// One warp adds up the parts of each parameter.
template <class A>
__global__ void __launch_bounds__(kThreads)
    finish_gate_gradient(const A* sums, int parts, int parameters, A* out) {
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

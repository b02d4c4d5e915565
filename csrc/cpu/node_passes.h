// The passes over nodes that come before and after a gather whose scores are products with a gate.
#pragma once
#include "cpu/threads.h"
#include "cpu/tile.h"

namespace fastfagcn {
namespace {

// For each node, the gradients of its score as a target and as a source, and its share of that of eps.
template <class A>
struct RowGradients {
  A* of[3];

  static size_t plane_bytes(const Aggregate& call) {
    return call.grad_parameters ? ceil_div(call.adjacency.rows, 16) * 16 * sizeof(A) : 0;
  }
  RowGradients(const Aggregate& call, char* memory) {
    for (int i = 0; i < 3; ++i) of[i] = reinterpret_cast<A*>(memory + i * plane_bytes(call));
  }
};

// Adds one tile's share to the lanes whose sums are the scores of `count` nodes from `first` on.
template <class T, class AnyTile>
FF_NOINLINE void score_nodes(const AnyTile tile, const Aggregate& call, int64_t first, int count,
                             Vec<T>* as_target, Vec<T>* as_source) {
  using A = Acc<T>;
  constexpr int K = AnyTile::K;
  const T* x = tile.within(call.gathered);
  const T* x_end = static_cast<const T*>(call.gathered) + tile.offset(call.adjacency.columns);
  const A* gate = tile.template within<A>(call.gate);
  GateTile<A, AnyTile> gates;
  gates.load(tile, gate);
  for (int node = 0; node < count; ++node) {
    const T* row = x + tile.offset(first + node);
    Vec<T> target = tile.slot() ? as_target[node] : Vec<T>{},
           source = tile.slot() ? as_source[node] : Vec<T>{};
    for (int shift = 0; shift < tile.channels(); shift += AnyTile::kChannels) {
      Vec<T> features[K];
      FF_UNROLLED(k, K) features[k] = tile.get(row + shift, k, x_end);
      if (AnyTile::kRepeats) gates.load(tile, gate + shift);
      target += tile.dot(lanes_of(features), lanes_of(gates.of[0]));
      source += tile.dot(lanes_of(features), lanes_of(gates.of[1]));
    }
    as_target[node] = target, as_source[node] = source;
  }
}

// Shared among the threads of a parallel region.
template <class T>
void fill_node_terms(const Aggregate& call) {
  using A = Acc<T>;
  constexpr int kNodes = 32;
  const Adjacency& adjacency = call.adjacency;
  const A bias = call.bias ? *static_cast<const A*>(call.bias) : A{0};
  const int64_t nodes = larger(adjacency.rows, adjacency.columns);
  Vec<T> lanes[2][kNodes] = {};
  A scores[2][kNodes] = {};
#pragma omp for schedule(static)
  for (int64_t first = 0; first < nodes; first += kNodes) {
    if (call.gate) {
      const int count = int(smaller<int64_t>(kNodes, nodes - first));
      each_repeated_tile<T>({call.width},
                            [&](auto tile) { score_nodes<T>(tile, call, first, count, lanes[0], lanes[1]); });
      for (int node = 0; node < count; node += kLanes<T>) {
        store(scores[0] + node, sum_each<A>(lanes[0] + node) + bias);
        store(scores[1] + node, sum_each<A>(lanes[1] + node));
      }
    }
    const auto fill = [&](void* all_terms, int64_t end, const A* from, const double* scale) {
      NodeTerm<A>* __restrict terms = static_cast<NodeTerm<A>*>(all_terms);
      const int64_t count = smaller<int64_t>(kNodes, end - first);
      claim(terms, (first + 8 * kNodes) * sizeof *terms, kNodes * sizeof *terms);
      if (scale)
        for (int64_t i = 0; i < count; ++i) terms[first + i] = {from[i], A(scale[first + i])};
      else
        for (int64_t i = 0; i < count; ++i) terms[first + i] = {from[i], 1};
    };
    fill(call.row_terms, adjacency.rows, scores[0], call.row_scale);
    fill(call.column_terms, adjacency.columns, scores[1], call.column_scale);
  }
}

// Other cores wrote most of the column terms. A small table comes over sooner in order than edge by edge.
template <class A>
void fetch_column_terms(const Walk& walk, int threads) {
  const int64_t bytes = walk.adjacency.columns * int64_t{sizeof(NodeTerm<A>)} * walk.heads;
  if (!walk.column_terms || threads == 1 || bytes > walk.core_cache_bytes / 2 ||
      bytes / 16 > walk.adjacency.edges / threads)
    return;
  for (int64_t byte = 0; byte < bytes; byte += 64) static_cast<const volatile char*>(walk.column_terms)[byte];
}

// dg = [da, db]^T x, and the gradients of the bias and eps. The parts depend on the number of nodes alone,
// so neither the thread count nor the visiting order changes a bit.
template <class T>
class GateReduction {
  using A = Acc<T>;
  using V = Vec<T>;
  static constexpr int kRowsAtOnce = 64;

 public:
  explicit GateReduction(const Aggregate& call)
      : call_(call),
        vectors_(vectors_in<T>(call.width)),
        part_rows_(part_rows(call.adjacency)),
        parts_(ceil_div(call.adjacency.rows, part_rows_)) {}

  int64_t parts() const { return parts_; }
  size_t bytes() const { return parts_ * part_vectors() * sizeof(V); }

  void sum_part(int64_t part, const RowGradients<A>& gradients, char* memory) const {
    V* sums = reinterpret_cast<V*>(memory) + part * part_vectors();
    __builtin_memset(sums, 0, part_vectors() * sizeof(V));
    const int64_t end = smaller<int64_t>((part + 1) * part_rows_, call_.adjacency.rows);
    double bias = 0, eps = 0;
    for (int64_t first = part * part_rows_; first < end; first += kRowsAtOnce) {
      const int64_t last = smaller(first + kRowsAtOnce, end);
      each_tile<T>({call_.width}, [&](auto tile) { sum_rows(tile, gradients, first, last, sums); });
      bias += total(gradients.of[0] + first, last - first);
      if (call_.x0) eps += total(gradients.of[2] + first, last - first);
    }
    sums[2 * vectors_] = V{A(bias), A(eps)};
  }

  void finish(const char* memory) const {
    A* out = static_cast<A*>(call_.grad_parameters);
    const auto add_parts = [&](int64_t slot, A* to, int count) {
      double totals[kLanes<T>] = {};
      for (int64_t part = 0; part < parts_; ++part) {
        const A* sums = reinterpret_cast<const A*>(memory) + (part * part_vectors() + slot) * kLanes<T>;
        for (int lane = 0; lane < kLanes<T>; ++lane) totals[lane] += sums[lane];
      }
      for (int lane = 0; lane < count; ++lane) to[lane] = A(totals[lane]);
    };
    const int count = smaller(call_.width, kLanes<T>);
    for (int side = 0; side < 2; ++side)
      for (int slot = 0; slot < vectors_; ++slot)  // the last one ends with the row, as in a tile
        add_parts(side * vectors_ + slot,
                  out + side * call_.width + smaller(slot * kLanes<T>, call_.width - count), count);
    add_parts(2 * vectors_, out + 2 * call_.width, 2);
  }

 private:
  const Aggregate& call_;
  int64_t vectors_, part_rows_, parts_;

  int64_t part_vectors() const { return 2 * vectors_ + 1; }

  static double total(const A* values, int64_t count) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; ++i) sum += values[i];
    return sum;
  }

  template <class AnyTile>
  FF_NOINLINE void sum_rows(const AnyTile tile, const RowGradients<A>& gradients, int64_t first, int64_t last,
                            V* sums) const {
    constexpr int K = AnyTile::K;
    const T* x = tile.within(call_.x);
    const T* x_end = static_cast<const T*>(call_.x) + tile.offset(call_.adjacency.rows);
    const A *as_target = gradients.of[0], *as_source = gradients.of[1];
    V target[K] = {}, source[K] = {};
    for (int64_t row = first; row < last; ++row)
      FF_UNROLLED(k, K) {
        const V features = tile.get(x + tile.offset(row), k, x_end);
        target[k] += as_target[row] * features;
        source[k] += as_source[row] * features;
      }
    FF_UNROLLED(k, K) {
      sums[tile.slot() + k] += tile.in_order(target, k);
      sums[vectors_ + tile.slot() + k] += tile.in_order(source, k);
    }
  }
};

}  // namespace
}  // namespace fastfagcn

// The passes over nodes that come before and after a gather.
#pragma once
#include "cpu/simd.h"

namespace fastfagcn {
namespace {

// The gradients of a node's score as a target and as a source, and its share of the gradient of eps.
template <class A>
struct RowGradient {
  A target, source, eps;
};

// Shared among the threads of a parallel region.
template <class T>
void fill_node_terms(const Aggregate& call) {
  using A = Acc<T>;
  const Adjacency adjacency = call.adjacency;
  const RowShape<T> shape(call.width);
  const auto* gate = static_cast<const A*>(call.gate);
  const auto* x = static_cast<const T*>(call.gathered);
  const T* x_end = x + int64_t{adjacency.columns} * shape.width;
  const A bias = call.bias ? *static_cast<const A*>(call.bias) : A{0};
  auto* row_terms = static_cast<NodeTerm<A>*>(call.row_terms);
  auto* column_terms = static_cast<NodeTerm<A>*>(call.column_terms);
  const Vec<T> target_tail = gate ? shape.tail.load(gate + shape.body) : Vec<T>{};
  const Vec<T> source_tail = gate ? shape.tail.load(gate + shape.width + shape.body) : Vec<T>{};
  const int64_t nodes = larger(adjacency.rows, adjacency.columns);
#pragma omp for schedule(static)
  for (int64_t node = 0; node < nodes; ++node) {
    A as_target = 0, as_source = 0;
    if (gate) {
      const T* row = x + node * shape.width;
      const Vec<T> last = shape.tail.load(row + shape.body, x_end);
      Vec<T> target = last * target_tail, source = last * source_tail;
      for (int f = 0; f < shape.body; f += kLanes<T>) {
        target += load(row + f) * load(gate + f);
        source += load(row + f) * load(gate + shape.width + f);
      }
      as_target = sum_lanes(target) + bias;
      as_source = sum_lanes(source);
    }
    if (node < adjacency.rows)
      row_terms[node] = {as_target, adjacency.row_scale ? A(adjacency.row_scale[node]) : 1};
    if (node < adjacency.columns)
      column_terms[node] = {as_source, adjacency.column_scale ? A(adjacency.column_scale[node]) : 1};
  }
}

// dx += da g0 + db g1, for rows wider than a tile, whose da and db are known only after their last tile.
template <class T>
void add_gate_terms(const Aggregate& call, const RowGradient<Acc<T>>* gradients, const int32_t* rows,
                    int count) {
  const RowShape<T> shape(call.width);
  const auto* target_gate = static_cast<const Acc<T>*>(call.gate);
  const auto* source_gate = target_gate + shape.width;
  const Vec<T> target_tail = shape.tail.load(target_gate + shape.body);
  const Vec<T> source_tail = shape.tail.load(source_gate + shape.body);
  for (int r = 0; r < count; ++r) {
    const auto sums = gradients[rows[r]];
    T* row = static_cast<T*>(call.out) + int64_t{rows[r]} * shape.width;
    for (int f = 0; f < shape.body; f += kLanes<T>)
      store(row + f,
            load(row + f) + sums.target * load(target_gate + f) + sums.source * load(source_gate + f));
    row += shape.body;
    shape.tail.store(row, shape.tail.load(row) + sums.target * target_tail + sums.source * source_tail);
  }
}

// dg = [da, db]^T x, and the gradients of the bias and eps. The parts depend on the number of nodes alone,
// so neither the thread count nor the visiting order changes a bit.
template <class T>
class GateReduction {
  using A = Acc<T>;
  static constexpr int kRowsAtOnce = 16;

 public:
  explicit GateReduction(const Aggregate& call)
      : call_(call),
        shape_(call.width),
        padded_width_(shape_.body + kLanes<T>),
        part_size_(2 * padded_width_ + 64 / sizeof(A)),
        part_rows_(larger<int64_t>(256, ceil_div(call.adjacency.rows, 256))),
        parts_(ceil_div(call.adjacency.rows, part_rows_)) {}

  size_t bytes() const { return parts_ * part_size_ * sizeof(A); }

  // Shared among the threads of a parallel region.
  void sum_parts(const RowGradient<A>* gradients, char* memory) const {
    const RowShape<T> shape = shape_;
    const auto* x = static_cast<const T*>(call_.x);
    const T* x_end = x + int64_t{call_.adjacency.rows} * shape.width;
#pragma omp for schedule(static) nowait
    for (int64_t part = 0; part < parts_; ++part) {
      A* sums = reinterpret_cast<A*>(memory) + part * part_size_;
      __builtin_memset(sums, 0, part_size_ * sizeof(A));
      const int64_t part_end = smaller<int64_t>((part + 1) * part_rows_, call_.adjacency.rows);
      double bias = 0, eps = 0;
      for (int64_t first = part * part_rows_; first < part_end; first += kRowsAtOnce) {
        const int64_t last = smaller(first + kRowsAtOnce, part_end);
        for (int f = 0; f <= shape.body; f += kLanes<T>) {
          Vec<T> target = {}, source = {};
          for (int64_t row = first; row < last; ++row) {
            const T* from = x + row * shape.width + f;
            prefetch<1>(from, kRowsAtOnce * int64_t{sizeof(T)} * shape.width, 0);
            const Vec<T> features = f < shape.body ? load(from) : shape.tail.load(from, x_end);
            target += gradients[row].target * features;
            source += gradients[row].source * features;
          }
          store(sums + f, load(sums + f) + target);
          store(sums + padded_width_ + f, load(sums + padded_width_ + f) + source);
        }
        for (int64_t row = first; row < last; ++row) bias += gradients[row].target, eps += gradients[row].eps;
      }
      sums[2 * padded_width_] = A(bias);
      sums[2 * padded_width_ + 1] = A(eps);
    }
  }

  void finish(char* memory) const {
    const A* sums = reinterpret_cast<const A*>(memory);
    A* out = static_cast<A*>(call_.grad_parameters);
    const int64_t counts[] = {shape_.width, shape_.width, 2};
    for (int section = 0; section < 3; ++section)
      for (int64_t f = 0; f < counts[section]; ++f) {
        double total = 0;
        for (int64_t part = 0; part < parts_; ++part)
          total += sums[part * part_size_ + section * padded_width_ + f];
        *out++ = A(total);
      }
  }

 private:
  const Aggregate& call_;
  RowShape<T> shape_;
  int64_t padded_width_, part_size_, part_rows_, parts_;
};

}  // namespace
}  // namespace fastfagcn

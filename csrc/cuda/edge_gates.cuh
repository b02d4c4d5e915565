// What an edge weighs. The kernels come in two variants. The plain one has one matrix, one head and at most a
// tanh of the node terms, and so needs fewer registers than the `kGeneral` one, which takes any call.
#pragma once
#include "cuda/edges.cuh"
#include "gates.h"

namespace fastfagcn {
namespace {

struct ScalarMath {
  template <class A>
  static __host__ __device__ __forceinline__ void tanh_each(A (&z)[1]) {
    if constexpr (sizeof(A) == 4) z[0] = tanhf(z[0]);
    else z[0] = tanh(z[0]);
  }
  template <class A>
  static __host__ __device__ __forceinline__ void exp_each(A (&z)[1]) {
    if constexpr (sizeof(A) == 4) z[0] = expf(z[0]);
    else z[0] = exp(z[0]);
  }
};

inline bool is_general(const Walk& walk) {
  return walk.batch > 1 || walk.heads > 1 || walk.edge_scores || walk.gate_kind > GateKind::kTanh;
}

// One head of one slice of the batch. Matrices and tables are read as if each of these had rows of its own,
// and neighbouring groups take neighbouring heads, so that one fetch of a whole row serves them all.
template <bool kGeneral>
struct Plane {
  int slice = 0, head = 0;

  // The row for `index`, in an array that has `count` rows for each plane. A negative index stays so.
  __device__ __forceinline__ int64_t row(const Walk& walk, int64_t index, int count) const {
    return !kGeneral || index < 0 ? index : (int64_t{slice} * count + index) * walk.heads + head;
  }
  __device__ __forceinline__ int of_row(const Walk& walk, int index) const {
    return int(row(walk, index, walk.adjacency.rows));
  }
  __device__ __forceinline__ int of_column(const Walk& walk, int index) const {
    return int(row(walk, index, walk.adjacency.columns));
  }
  __device__ __forceinline__ bool keeps(const Walk& walk, const Dropout& dropout, Edge edge) const {
    return !walk.seed || dropout.keeps(unsigned(row(walk, edge.id, walk.adjacency.edges)));
  }

  // Takes the plane out of an index into (batch, count, heads). An index past the end becomes `count`.
  __device__ __forceinline__ int64_t split(const Walk& walk, int64_t index, int64_t count) {
    if (!kGeneral) return index;
    if (index >= walk.batch * count * walk.heads) return count;
    head = int(index % walk.heads), index /= walk.heads;
    slice = int(index / count);
    return index - slice * count;
  }
};

// One edge's inputs, and after `apply` its gate.
template <class A, bool kGeneral>
struct EdgeGate {
  NodeTerm<A> other;
  A edge_score = 0, peak = 0;
  A dot = 1;  // in the softmax's backward pass, D over the denominator
  A value, slope;

  // `own_row` is the row of the plane.
  __device__ __forceinline__ EdgeGate(const Walk& walk, Plane<kGeneral> plane, int own_row, Edge edge)
      : other(term_or_unit<A>(walk.column_terms, plane.of_column(walk, edge.column))) {
    if (!kGeneral || edge.column < 0) return;
    if (walk.edge_scores)
      edge_score =
          __ldg(static_cast<const A*>(walk.edge_scores) + int64_t{edge.id} * walk.heads + plane.head);
    if (const auto* terms = static_cast<const SoftmaxTerm<A>*>(walk.softmax_terms)) {
      if (!walk.backward) peak = terms[own_row].peak;
      else {
        const SoftmaxTerm<A> term = terms[plane.of_column(walk, edge.column)];
        peak = term.peak, dot = term.factor;
      }
    }
  }

  __device__ __forceinline__ A score(A own_score) const {
    return kGeneral ? own_score + other.score + edge_score : own_score + other.score;
  }

  __device__ __forceinline__ void apply(const Walk& walk, A own_score, bool is_gated) {
    value = 1, slope = 0;
    if (!is_gated) return;
    A z[1] = {score(own_score)}, slopes[1];
    const A peaks[1] = {peak};
    FF_WITH_GATE(kGeneral ? walk.gate_kind : GateKind::kTanh, apply_to, z, slopes, peaks,
                 A(walk.negative_slope))
    value = z[0], slope = slopes[0];
  }

 private:
  template <GateKind kGate>
  static __device__ __forceinline__ void apply_to(A (&z)[1], A (&slopes)[1], const A (&peaks)[1], A leak) {
    apply_gate<kGate, ScalarMath>(z, slopes, peaks, leak);
  }
};

}  // namespace
}  // namespace fastfagcn

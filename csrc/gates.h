// Each gate's value and slope, for the CPU and CUDA kernels. fastfagcn/reference/gates.py has the formulas.
#pragma once
#include "common.h"

namespace fastfagcn {
namespace {

template <class V, class A>
FF_INLINE V leaky_relu(V z, A negative_slope) {
  return z > 0 ? z : z * negative_slope;
}

// Replaces each `z` by the gate's value, and gives its slope. `V` is a number or a vector of them, and `Math`
// has `tanh_each` and `exp_each` for it. The softmax is left without its denominator, and with `peak` taken
// from its exponent, so that it is at most 1.
template <GateKind kGate, class Math, class V, int kCount, class A>
FF_INLINE void apply_gate(V (&z)[kCount], V (&slope)[kCount], const V (&peak)[kCount], A negative_slope) {
  const V zero = {}, one = zero + 1;
  if constexpr (kGate == GateKind::kTanh) {
    Math::tanh_each(z);
    FF_UNROLLED(i, kCount) slope[i] = 1 - z[i] * z[i];
  } else if constexpr (kGate == GateKind::kSigmoid) {
    V small[kCount];  // exp(-|z|), which cannot overflow
    FF_UNROLLED(i, kCount) small[i] = z[i] > 0 ? -z[i] : z[i];
    Math::exp_each(small);
    FF_UNROLLED(i, kCount) {
      const V upper = 1 / (1 + small[i]), lower = small[i] * upper;
      z[i] = z[i] > 0 ? upper : lower, slope[i] = upper * lower;
    }
  } else if constexpr (kGate == GateKind::kRelu) {
    FF_UNROLLED(i, kCount) slope[i] = z[i] > 0 ? one : zero, z[i] = z[i] < 0 ? zero : z[i];
  } else if constexpr (kGate == GateKind::kIdentity) {
    FF_UNROLLED(i, kCount) slope[i] = one;
  } else {
    FF_UNROLLED(i, kCount) {
      const V leaked = leaky_relu(z[i], negative_slope);
      slope[i] = z[i] > 0 ? one : one * negative_slope;
      // A fused multiply-add would keep the product's rounding error, which is large for a huge score.
      // The peak less itself is not always 0: a score of infinity must give NaN, as in torch.softmax.
      z[i] = leaked == peak[i] ? peak[i] - peak[i] : leaked - peak[i];
    }
    Math::exp_each(z);
    FF_UNROLLED(i, kCount) slope[i] *= z[i];
  }
}

// The peak of a row without edges. It is finite, so that scores of minus infinity mask their edges.
template <class A>
constexpr A kLowestPeak = sizeof(A) == 8 ? A(-0x1.fffffffffffffp1023) : A(-0x1.fffffep127);

// The softmax's denominator as a factor. A row whose edges are all masked gives zeros.
template <class V>
FF_INLINE V inverse_or_zero(V sum) {
  return sum == 0 ? sum : 1 / sum;
}

}  // namespace
}  // namespace fastfagcn

// Calls `function<gate>(...)` with a gate that is known only at run time.
#define FF_WITH_GATE(gate, function, ...)         \
  switch (gate) {                                 \
    case GateKind::kSigmoid:                      \
      function<GateKind::kSigmoid>(__VA_ARGS__);  \
      break;                                      \
    case GateKind::kRelu:                         \
      function<GateKind::kRelu>(__VA_ARGS__);     \
      break;                                      \
    case GateKind::kSoftmax:                      \
      function<GateKind::kSoftmax>(__VA_ARGS__);  \
      break;                                      \
    case GateKind::kIdentity:                     \
      function<GateKind::kIdentity>(__VA_ARGS__); \
      break;                                      \
    default:                                      \
      function<GateKind::kTanh>(__VA_ARGS__);     \
  }

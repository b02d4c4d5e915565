// tanh and exp on whole vectors.
#pragma once
#include "cpu/simd.h"

namespace fastfagcn {
namespace {

// Into [-limit, limit]. A NaN passes.
FF_INLINE Floats clamp(Floats z, float limit) {
#if defined(__AVX512F__)
  return _mm512_max_ps(splat(-limit), _mm512_min_ps(splat(limit), z));
#elif defined(__AVX2__)
  return _mm256_max_ps(splat(-limit), _mm256_min_ps(splat(limit), z));
#else
  z = z > limit ? splat(limit) : z;
  return z < -limit ? splat(-limit) : z;
#endif
}

// Splits exp z into power * (1 + rest). Each step is taken for all the vectors in turn, since one vector's
// steps would only wait for one another.
template <int kCount>
FF_INLINE void split_exp(const Floats (&z)[kCount], Floats (&power)[kCount], Floats (&rest)[kCount],
                         bool exact) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Floats r[kCount];
  FF_UNROLLED(i, kCount) power[i] = z[i] * 1.44269504f + (kRounder + 127);
  FF_UNROLLED(i, kCount) rest[i] = power[i] - (kRounder + 127);
  // With log 2 in one part, r has an error of about z / 2^24.
  FF_UNROLLED(i, kCount)
    r[i] = exact ? z[i] - rest[i] * 0.693359375f + rest[i] * 2.12194440e-4f : z[i] - rest[i] * 0.693147181f;
  FF_UNROLLED(i, kCount) rest[i] = 1.f / 720 + r[i] * (1.f / 5040);
  FF_UNROLLED(i, kCount) rest[i] = 1.f / 120 + r[i] * rest[i];
  FF_UNROLLED(i, kCount) rest[i] = 1.f / 24 + r[i] * rest[i];
  FF_UNROLLED(i, kCount) rest[i] = 1.f / 6 + r[i] * rest[i];
  FF_UNROLLED(i, kCount) rest[i] = 0.5f + r[i] * rest[i];
  FF_UNROLLED(i, kCount) rest[i] = r[i] + r[i] * r[i] * rest[i];
  FF_UNROLLED(i, kCount) power[i] = Floats(Words(power[i]) << 23);
}

struct VectorMath {
  // tanh z = m / (m + 2) with m = expm1(2z), which keeps the relative error near 1e-7 for small z too.
  template <int kCount>
  static FF_INLINE void tanh_each(Floats (&z)[kCount]) {
    Floats power[kCount], m[kCount];
    FF_UNROLLED(i, kCount) z[i] = clamp(z[i] + z[i], 20.f);
    split_exp(z, power, m, false);  // where that rounds much, tanh is flat
    FF_UNROLLED(i, kCount) m[i] = power[i] * m[i] + (power[i] - 1.f);
    FF_UNROLLED(i, kCount) z[i] = m[i] / (m[i] + 2.f);
  }

  // For z of at most 0. Results below 2e-35 are 0, before their products could be slow subnormal numbers.
  template <int kCount>
  static FF_INLINE void exp_each(Floats (&z)[kCount]) {
    constexpr float kLimit = 80;
    Floats power[kCount], rest[kCount];
    FF_UNROLLED(i, kCount) z[i] = clamp(z[i], kLimit);
    split_exp(z, power, rest, true);
    FF_UNROLLED(i, kCount) z[i] = z[i] == -kLimit ? Floats{} : power[i] * rest[i] + power[i];
  }

  template <int kCount>
  static FF_INLINE void tanh_each(Vec<double> (&z)[kCount]) {
    for (Vec<double>& vector : z)
      for (int lane = 0; lane < kLanes<double>; ++lane) vector[lane] = __builtin_tanh(vector[lane]);
  }

  template <int kCount>
  static FF_INLINE void exp_each(Vec<double> (&z)[kCount]) {
    for (Vec<double>& vector : z)
      for (int lane = 0; lane < kLanes<double>; ++lane) vector[lane] = __builtin_exp(vector[lane]);
  }
};

}  // namespace
}  // namespace fastfagcn

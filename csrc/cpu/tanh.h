// tanh on whole vectors.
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

// tanh z = m / (m + 2) with m = expm1(2z), which keeps the relative error near 1e-7 for small z too. Each
// step is taken for all the vectors in turn, since one vector's steps would only wait for one another.
template <int kCount>
FF_INLINE void tanh_each(Floats (&z)[kCount]) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Floats shifted[kCount], r[kCount], m[kCount];
  FF_UNROLLED(i, kCount) z[i] = clamp(z[i] + z[i], 20.f);
  FF_UNROLLED(i, kCount) shifted[i] = z[i] * 1.44269504f + (kRounder + 127);
  FF_UNROLLED(i, kCount) m[i] = shifted[i] - (kRounder + 127);
  FF_UNROLLED(i, kCount) r[i] = z[i] - m[i] * 0.693147181f;  // where this rounds much, tanh is flat
  FF_UNROLLED(i, kCount) m[i] = 1.f / 720 + r[i] * (1.f / 5040);
  FF_UNROLLED(i, kCount) m[i] = 1.f / 120 + r[i] * m[i];
  FF_UNROLLED(i, kCount) m[i] = 1.f / 24 + r[i] * m[i];
  FF_UNROLLED(i, kCount) m[i] = 1.f / 6 + r[i] * m[i];
  FF_UNROLLED(i, kCount) m[i] = 0.5f + r[i] * m[i];
  FF_UNROLLED(i, kCount) m[i] = r[i] + r[i] * r[i] * m[i];
  FF_UNROLLED(i, kCount) {
    const Floats power = Floats(Words(shifted[i]) << 23);
    m[i] = power * m[i] + (power - 1.f);
  }
  FF_UNROLLED(i, kCount) z[i] = m[i] / (m[i] + 2.f);
}

template <int kCount>
FF_INLINE void tanh_each(Vec<double> (&z)[kCount]) {
  for (Vec<double>& vector : z)
    for (int lane = 0; lane < kLanes<double>; ++lane) vector[lane] = __builtin_tanh(vector[lane]);
}

}  // namespace
}  // namespace fastfagcn

// Vectors of the widest kind that this copy of the kernels is compiled for, and conversions to them.
#pragma once
#include "common.h"

#ifdef __SSE2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FF_INLINED __attribute__((always_inline))  // for lambdas
#define FF_NOINLINE __attribute__((noinline))      // a hot loop gets the registers to itself

namespace fastfagcn {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;  // SSE2 or NEON, which every 64-bit x86 or Arm processor has
#endif

template <class E, int kBytes = kVectorBytes>
struct VectorOf {
  typedef E type __attribute__((vector_size(kBytes)));
};
template <class T>
using Vec = typename VectorOf<Acc<T>>::type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(Acc<T>);
using Floats = Vec<float>;
using Words = VectorOf<uint32_t>::type;
using HalfWords = VectorOf<uint16_t, kVectorBytes / 2>::type;

// A vector's worth of features as they lie in memory.
template <class T>
struct StoredAs {
  using type = HalfWords;
};
template <>
struct StoredAs<float> {
  using type = Vec<float>;
};
template <>
struct StoredAs<double> {
  using type = Vec<double>;
};
template <class T>
using Stored = typename StoredAs<T>::type;

template <class V>
FF_INLINE V read(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
FF_INLINE void write(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class A>
FF_INLINE Vec<A> splat(A value) {
  return value - Vec<A>{};
}

// Pins a value in a register. Otherwise the compiler loads it again for each use.
template <class V>
FF_INLINE void keep_in_register([[maybe_unused]] V& vector) {
#ifdef __AVX2__
  asm("" : "+v"(vector));
#endif
}

FF_INLINE Words zero_extend(HalfWords halves) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(halves)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

FF_INLINE Floats widen(Floats stored, float) { return stored; }
FF_INLINE Floats narrow(Floats value, float) { return value; }
FF_INLINE Vec<double> widen(Vec<double> stored, double) { return stored; }
FF_INLINE Vec<double> narrow(Vec<double> value, double) { return value; }
FF_INLINE Floats widen(HalfWords stored, BFloat16) { return Floats(zero_extend(stored) << 16); }

// The nearest bfloat16 in the high half of each word. The low half is left unspecified.
FF_INLINE Words round_to_bfloat16(Floats value) {
  const Words bits = Words(value);
  return value == value ? bits + 0x7FFFu + ((bits >> 16) & 1u) : Words{} + 0x7FC00000u;
}

FF_INLINE HalfWords narrow(Floats value, BFloat16) {
  return __builtin_convertvector(round_to_bfloat16(value) >> 16, HalfWords);
}

FF_INLINE Floats widen(HalfWords stored, Float16) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(stored));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(stored));
#elif defined(__aarch64__)
  return Floats(vcvt_f32_f16(float16x4_t(stored)));
#else
  // Moved into a float's fields, the number is right but for the exponent's bias, subnormals included.
  const Words bits = zero_extend(stored), magnitude = (bits & 0x7FFFu) << 13;
  const Words finite = Words(Floats(magnitude) * 0x1p112f);
  return Floats((magnitude >= 0x0F800000u ? magnitude | 0x7F800000u : finite) | (bits & 0x8000u) << 16);
#endif
}

FF_INLINE HalfWords narrow(Floats value, Float16) {
#if defined(__AVX512F__)
  return HalfWords(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return HalfWords(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return HalfWords(vcvt_f16_f32(float32x4_t(value)));
#else
  const Words bits = Words(value), magnitude = bits & 0x7FFFFFFFu;
  const Words normal = (magnitude - (112u << 23) + 0xFFFu + ((magnitude >> 13) & 1u)) >> 13;
  // Floats near 0.5 are spaced like float16's subnormals, so this addition does the rounding.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - 0x3F000000u;
  const Words beyond = magnitude > 0x7F800000u ? Words{} + 0x7E00u : Words{} + 0x7C00u;
  const Words rounded = magnitude < 0x38800000u ? subnormal : magnitude < 0x47800000u ? normal : beyond;
  return __builtin_convertvector(rounded | ((bits >> 16) & 0x8000u), HalfWords);
#endif
}

template <class T>
FF_INLINE Vec<T> load(const T* from) {
  return widen(read<Stored<T>>(from), T{});
}
template <class T>
FF_INLINE void store(T* to, Vec<T> value) {
  write(to, narrow(value, T{}));
}

// A vector of which only the first `count` lanes exist, and never all. The others load as zero.
template <class T>
class Tail {
 public:
  explicit Tail(int count) : count_(count) {
#ifdef __AVX512F__
    mask_ = __mmask16((1u << count) - 1);
#else
    for (int lane = 0; lane < kLanes<T>; ++lane) mask_[lane] = lane < count ? -1 : 0;
#endif
  }

  // Without masked loads, this reads on into the next row where `array_end` shows that there is one.
  template <class E>
  FF_INLINE Vec<T> load(const E* from, [[maybe_unused]] const E* array_end = nullptr) const {
#ifdef __AVX512F__
    if constexpr (sizeof(E) == 8) return _mm512_maskz_loadu_pd(__mmask8(mask_), from);
    else if constexpr (sizeof(E) == 4) return _mm512_maskz_loadu_ps(mask_, from);
    else return widen(HalfWords(_mm256_maskz_loadu_epi16(mask_, from)), E{});
#else
    if (array_end && array_end - from >= kLanes<T>) return Vec<T>(Mask(fastfagcn::load(from)) & mask_);
    Stored<E> lanes = {};
    FF_UNROLLED(lane, kLanes<T> - 1)
      if (lane < count_) lanes[lane] = read<__typeof__(lanes[0])>(from + lane);
    return widen(lanes, E{});
#endif
  }

  template <class E>
  FF_INLINE void store(E* to, Vec<T> value) const {
#ifdef __AVX512F__
    if constexpr (sizeof(E) == 8) _mm512_mask_storeu_pd(to, __mmask8(mask_), value);
    else if constexpr (sizeof(E) == 4) _mm512_mask_storeu_ps(to, mask_, value);
    else _mm256_mask_storeu_epi16(to, mask_, __m256i(narrow(value, E{})));
#else
    const Stored<E> lanes = narrow(value, E{});
    FF_UNROLLED(lane, kLanes<T> - 1)
      if (lane < count_) write(to + lane, lanes[lane]);
#endif
  }

 private:
#ifdef __AVX512F__
  using Mask = __mmask16;
#else
  using Mask = decltype(Vec<T>{} < Vec<T>{});
#endif
  [[maybe_unused]] int count_;
  Mask mask_;
};

}  // namespace
}  // namespace fastfagcn

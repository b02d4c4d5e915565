// Vectors of the widest kind that this copy of the kernels is compiled for, and conversions to them.
#pragma once
#include <type_traits>

#include "common.h"

#ifdef __SSE2__
#include <immintrin.h>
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
constexpr int kVectorBytes = 16;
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

// Or else the compiler loads it again for each use.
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

// Writes around the cache, which also spares reading the line first. `to` is aligned to the stored vector.
template <class V>
FF_INLINE void stream(void* to, V stored) {
#ifdef __AVX512F__
  if constexpr (sizeof stored == 64)
    return _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(stored));
#endif
#ifdef __AVX2__
  if constexpr (sizeof stored == 32)
    return _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(stored));
#endif
#ifdef __SSE2__
  if constexpr (sizeof stored == 16) return _mm_stream_si128(reinterpret_cast<__m128i*>(to), __m128i(stored));
#endif
  write(to, stored);
}

// Other threads may see streamed writes late, unless this comes between.
FF_INLINE void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

// The last vector of a row, of which only the first `count` lanes exist. The others load as zero.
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
    if (is_whole()) return fastfagcn::load(from);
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

  FF_INLINE void store(T* to, Vec<T> value) const {
    if (is_whole()) return fastfagcn::store(to, value);
#ifdef __AVX512F__
    if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(to, __mmask8(mask_), value);
    else if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, mask_, value);
    else _mm256_mask_storeu_epi16(to, mask_, __m256i(narrow(value, T{})));
#else
    const Stored<T> lanes = narrow(value, T{});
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
  int count_;
  Mask mask_;

  // Worth a branch even with masks, since some processors do not prefetch ahead of masked loads.
  FF_INLINE bool is_whole() const { return __builtin_expect(count_ == kLanes<T>, true); }
};

// A line that is read once should not push gathered rows out of the last-level cache.
enum class Keep { kBriefly = 0, kLong = 3 };

// Asks for the line at `offset` bytes past `base`, which need not exist.
template <Keep kKeep = Keep::kLong>
FF_INLINE void prefetch(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + offset), 0, int(kKeep));
  asm volatile("");  // GCC drops calls to functions that only prefetch
}

// Takes lines that are about to be written from the caches of other cores. On a processor of several dies
// that is slower than a read from memory.
FF_INLINE void claim(const void* base, int64_t offset, int64_t bytes) {
  for (int64_t byte = 0; byte < bytes; byte += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + offset + byte), 1);
}

template <class V>
using LaneMask = decltype(V{} < V{});

template <class V>
FF_INLINE LaneMask<V> lane_numbers() {
  LaneMask<V> numbers = {};
  for (unsigned lane = 0; lane < sizeof(V) / sizeof(numbers[0]); ++lane) numbers[lane] = lane;
  return numbers;
}

// Lane i is lane `pick[i]` of the two vectors laid end to end.
template <class V>
FF_INLINE V shuffle(V low, V high, LaneMask<V> pick) {
#ifdef __clang__
  constexpr int kCount = sizeof(V) / sizeof(low[0]);
  V picked;
  for (int lane = 0; lane < kCount; ++lane)
    picked[lane] = pick[lane] < kCount ? low[pick[lane]] : high[pick[lane] - kCount];
  return picked;
#else
  return __builtin_shuffle(low, high, pick);
#endif
}

// Every second lane of two vectors, starting with lane `kFirst`.
template <int kFirst, class V>
FF_INLINE V alternate_lanes(V low, V high) {
  return shuffle(low, high, 2 * lane_numbers<V>() + kFirst);
}

// Lane i is the sum of `vectors[i]`, added in the same order for every i. It takes a quarter of the shuffles
// that summing each vector alone would.
template <class A, int kCount = kLanes<A>>
FF_INLINE Vec<A> sum_each(const Vec<A>* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    const Vec<A> low = sum_each<A, kCount / 2>(vectors), high = sum_each<A, kCount / 2>(vectors + kCount / 2);
    return alternate_lanes<0>(low, high) + alternate_lanes<1>(low, high);
  }
}

// A vector filled with `table[indices[0]]`, `table[indices[1]]` and so on.
template <class V, class E>
FF_INLINE V pick(const E* table, const int32_t* indices) {
#ifdef __AVX512F__
  if constexpr (sizeof(E) == 8) {  // AMD's gather instructions take twice as long
    __m512d picked = _mm512_set1_pd(read<double>(table + indices[0]));
    FF_UNROLLED(i, 7)
      picked = _mm512_mask_broadcastsd_pd(picked, 2 << i, _mm_set_sd(read<double>(table + indices[i + 1])));
    return V(picked);
  }
#endif
  if constexpr (sizeof(E) == 16) {
    E picked[sizeof(V) / 16];
    FF_UNROLLED(i, int(sizeof(V) / 16)) picked[i] = table[indices[i]];
    return read<V>(picked);
  } else {
    using Lane = std::conditional_t<sizeof(E) == 8, double, float>;
    typename VectorOf<Lane>::type picked;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<Lane>; ++i) picked[i] = read<Lane>(table + indices[i]);
    return V(picked);
  }
}

// One bit for each lane of a comparison.
FF_INLINE uint32_t bits_of(LaneMask<Words> mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(mask));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(mask));
#else
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}

// For each 8-bit mask, the positions of its set bits, one to a byte.
struct SetLanes {
  int64_t of[256] = {};
  constexpr SetLanes() {
    for (int mask = 0; mask < 256; ++mask)
      for (int lane = 7; lane >= 0; --lane)
        if (mask >> lane & 1) of[mask] = of[mask] << 8 | lane;
  }
};
[[maybe_unused]] constexpr SetLanes kSetLanes{};

// Moves the lanes whose bits are set to the front.
FF_INLINE Words compress(Words words, uint32_t bits) {
#if defined(__AVX512F__)
  return Words(_mm512_mask_compress_epi32(__m512i(words), __mmask16(bits), __m512i(words)));
#elif defined(__AVX2__)
  const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kSetLanes.of[bits]));
  return Words(_mm256_permutevar8x32_epi32(__m256i(words), order));
#else
  const int64_t order = kSetLanes.of[bits];
  return Words{words[order & 3], words[order >> 8 & 3], words[order >> 16 & 3], words[order >> 24 & 3]};
#endif
}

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

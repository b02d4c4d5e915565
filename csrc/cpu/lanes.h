// Moving values between the lanes of vectors.
#pragma once
#include <type_traits>

#include "cpu/simd.h"

namespace fastfagcn {
namespace {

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

// Lane i is lane `pick[i]` of one vector, which takes fewer instructions where `pick` is not a constant.
template <class V>
FF_INLINE V permute(V vector, LaneMask<V> pick) {
#ifdef __clang__
  return shuffle(vector, vector, pick);
#else
  return __builtin_shuffle(vector, pick);
#endif
}

// Every second lane of two vectors, starting with lane `kFirst`.
template <int kFirst, class V>
FF_INLINE V alternate_lanes(V low, V high) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(low[0]) == 4)  // the compiler would take two slow shuffles across the halves
    return V(_mm256_permute4x64_pd(
        __m256d(_mm256_shuffle_ps(__m256(low), __m256(high), kFirst ? 0xDD : 0x88)), 0xD8));
#endif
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

// A vector whose halves are read from two places.
template <class V>
FF_INLINE V join_halves(const void* low, const void* high) {
#if defined(__AVX512F__)
  return V(_mm512_insertf64x4(_mm512_castpd256_pd512(read<__m256d>(low)), read<__m256d>(high), 1));
#elif defined(__AVX2__)
  return V(_mm256_set_m128d(read<__m128d>(high), read<__m128d>(low)));
#else
  return V(Vec<double>{read<double>(low), read<double>(high)});
#endif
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

}  // namespace
}  // namespace fastfagcn

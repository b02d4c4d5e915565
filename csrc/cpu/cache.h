// Telling the processor what to fetch early, and what to keep out of its caches.
#pragma once
#include "cpu/simd.h"

namespace fastfagcn {
namespace {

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

}  // namespace
}  // namespace fastfagcn

// Arithmetic that the CPU and CUDA kernels share. It is all local to the including file: the CPU source is
// compiled once for each instruction set, and the linker must not merge those copies.
#pragma once
#include <type_traits>

#include "kernels.h"

// FF_UNROLLED is a loop that is unrolled in full, so that the arrays it indexes stay in registers.
#ifdef __CUDACC__
#define FF_INLINE __host__ __device__ __forceinline__
#define FF_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#else
#define FF_INLINE inline __attribute__((always_inline))
#define FF_UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); ++i)
#endif

namespace fastfagcn {
namespace {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class T>
struct Accumulator {
  using type = float;
};
template <>
struct Accumulator<double> {
  using type = double;
};
template <class T>
using Acc = typename Accumulator<T>::type;

// The type of sums that are kept for later. They can exceed float16's range where no result does.
template <class T>
using Kept = std::conditional_t<std::is_same_v<T, Float16>, float, T>;

// Calls `body` with a value of the C++ type that `dtype` names.
template <class Body>
void with_dtype(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::kFloat32:
      return body(float{});
    case Dtype::kFloat64:
      return body(double{});
    case Dtype::kBFloat16:
      return body(BFloat16{});
    case Dtype::kFloat16:
      return body(Float16{});
  }
}

// What a gather sums: the first accumulator alone, both for a later backward pass, or both within it.
enum class Pass { kValues, kValuesAndSlopes, kBackward };

template <class T>
FF_INLINE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}
template <class T>
FF_INLINE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}
FF_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Item `index` of a schedule. A hub met as a whole row comes back with no row and no edges.
FF_INLINE Item item_at(const Adjacency& adjacency, int64_t index) {
  if (adjacency.ordered || index < adjacency.num_chunks) return adjacency.items[index];
  const int32_t row = int32_t(index - adjacency.num_chunks);
  const int32_t begin = adjacency.offsets[row], end = adjacency.offsets[row + 1];
  return end - begin > adjacency.longest ? Item{-1, 0, 0, 0} : Item{row, begin, end, 0};
}

// A side with no nodes has a null table, and the backward pass still reads the other.
FF_INLINE bool fills_terms(const Aggregate& call) {
  return (!call.backward || call.has_given_scores) && (call.row_terms || call.column_terms);
}

inline EdgeDot edge_gradient_of(const Aggregate& call) { return {call, call.x, call.grad_edge_scores, true}; }

// Dropout is a hash of the edge's id, so both directions agree with no stored mask.
// fastfagcn/reference/dropout.py defines it.
struct Dropout {
  uint32_t low, high, threshold;

  FF_INLINE Dropout(const int64_t* seed, double probability)
      : low(seed ? uint32_t(*seed) : 0),
        high(seed ? uint32_t(*seed >> 32) : 0),
        threshold(uint32_t(probability * 2147483648.0)) {}

  FF_INLINE explicit Dropout(const Walk& walk) : Dropout(walk.seed, walk.dropout) { low += walk.first_id; }

  // `Ids` is uint32_t or a vector of them.
  template <class Ids>
  FF_INLINE auto keeps(Ids ids) const {
    Ids hash = (ids + low) * 0x9E3779B1u;
    hash = (hash ^ (hash >> 16) ^ high) * 0x7FEB352Du;
    hash = (hash ^ (hash >> 15)) * 0x846CA68Bu;
    return ((hash ^ (hash >> 16)) >> 1) >= threshold;
  }
};

inline double survivor_scale(double dropout) { return dropout < 1 ? 1 / (1 - dropout) : 0; }

// Cuts one allocation into aligned parts: reserve each, then add the offsets to the allocated base.
struct Arena {
  size_t bytes = 0;

  size_t reserve(size_t size) {
    const size_t offset = bytes;
    bytes += (size + 255) / 256 * 256;
    return offset;
  }
};

}  // namespace
}  // namespace fastfagcn

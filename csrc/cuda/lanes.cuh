// How the lanes of a warp share rows: a group of 4 to 32 lanes takes a row, 16 bytes to a lane.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <initializer_list>

#include "cuda/runtime.cuh"

#define FF_UNROLL _Pragma("unroll")
#define FF_EACH_CHANNEL FF_UNROLL for (int k = 0; k < kPerLane<T>; ++k)

namespace fastfagcn {
namespace {

template <class T> constexpr int kPerLane = 16 / sizeof(T);

__device__ __forceinline__ float widen(float value) { return value; }
__device__ __forceinline__ double widen(double value) { return value; }
__device__ __forceinline__ float widen(BFloat16 value) { return __uint_as_float(unsigned{value.bits} << 16); }
__device__ __forceinline__ float widen(Float16 value) { return __half2float(__ushort_as_half(value.bits)); }
__device__ __forceinline__ void narrow(float value, float& to) { to = value; }
__device__ __forceinline__ void narrow(double value, double& to) { to = value; }
__device__ __forceinline__ void narrow(float value, BFloat16& to) {
  to.bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
}
__device__ __forceinline__ void narrow(float value, Float16& to) { to.bits = __half_as_ushort(__float2half_rn(value)); }

// One lane's channels of a row, widened for arithmetic.
template <class T>
struct Channels {
  Acc<T> of[kPerLane<T>];

  __device__ __forceinline__ Acc<T>& operator[](int k) { return of[k]; }
  __device__ __forceinline__ Acc<T> operator[](int k) const { return of[k]; }

  __device__ __forceinline__ void add(Acc<T> factor, const Channels& other) { FF_EACH_CHANNEL of[k] += factor * other[k]; }

  __device__ __forceinline__ Channels times(Acc<T> factor) const {
    Channels product;
    FF_EACH_CHANNEL product[k] = factor * of[k];
    return product;
  }

  __device__ __forceinline__ Acc<T> dot(const Channels& other) const {
    Acc<T> sum = 0;
    FF_EACH_CHANNEL sum += of[k] * other[k];
    return sum;
  }
};

__device__ __forceinline__ unsigned word_of(uint4 bytes, int index) {
  return index == 0 ? bytes.x : index == 1 ? bytes.y : index == 2 ? bytes.z : bytes.w;
}

template <class T>
__device__ __forceinline__ Channels<T> unpack(uint4 bytes) {
  Channels<T> channels;
  FF_EACH_CHANNEL {
    if constexpr (sizeof(T) == 8) channels[k] = __hiloint2double(word_of(bytes, 2 * k + 1), word_of(bytes, 2 * k));
    else if constexpr (sizeof(T) == 4) channels[k] = __uint_as_float(word_of(bytes, k));
    else channels[k] = widen(T{uint16_t(word_of(bytes, k / 2) >> k % 2 * 16)});
  }
  return channels;
}

template <>
__device__ __forceinline__ Channels<BFloat16> unpack(uint4 bytes) {
  using T = BFloat16;
  Channels<T> channels;  // one instruction for each channel
  FF_EACH_CHANNEL channels[k] = __uint_as_float(k % 2 ? word_of(bytes, k / 2) & 0xFFFF0000u : word_of(bytes, k / 2) << 16);
  return channels;
}

template <class T>
__device__ __forceinline__ uint4 pack(const Channels<T>& channels) {
  T elements[kPerLane<T>];
  FF_EACH_CHANNEL narrow(channels[k], elements[k]);
  uint4 bytes;
  memcpy(&bytes, elements, sizeof bytes);
  return bytes;
}

// A row is `vectors` runs of 16 bytes, in `tiles` of `group` lanes. When every matrix is `aligned`, a vector is
// adjacent channels. Otherwise vector v is channels v, v + vectors, ..., which lanes read and write coalesced
// one element at a time, and the gathered matrix is first copied to that layout.
struct RowLayout {
  int width, vectors, group, group_shift, tiles;
  bool aligned;

  RowLayout(int width, int per_lane, int widest_group, std::initializer_list<const void*> matrices)
      : width(width), vectors(int(ceil_div(width, per_lane))), group(4), group_shift(2), aligned(width % per_lane == 0) {
    while (group < smaller(vectors, widest_group)) group *= 2, ++group_shift;
    tiles = int(ceil_div(vectors, group));
    for (const void* matrix : matrices) aligned &= uintptr_t(matrix) % 16 == 0;
  }

  __device__ __forceinline__ int lane() const { return threadIdx.x & (group - 1); }
  __device__ __forceinline__ int64_t group_index() const { return thread_index() >> group_shift; }
  __device__ __forceinline__ int vector_in_tile() const { return blockIdx.y * group + lane(); }

  template <class T>
  __device__ __forceinline__ int channel(int vector, int k) const {
    return aligned ? vector * kPerLane<T> + k : k * vectors + vector;
  }

  // Channels past the row's end read as zero. `kOnce` marks data that should not displace gathered rows.
  template <class T, bool kOnce = true>
  __device__ __forceinline__ Channels<T> load(const void* matrix, int64_t row, int vector) const {
    Channels<T> channels = {};
    if (vector >= vectors) return channels;
    if (aligned) {
      const uint4* from = static_cast<const uint4*>(matrix) + row * vectors + vector;
      return unpack<T>(kOnce ? __ldcs(from) : __ldg(from));
    }
    const T* from = static_cast<const T*>(matrix) + row * width + vector;
    FF_EACH_CHANNEL if (k * vectors + vector < width) channels[k] = widen(from[k * vectors]);
    return channels;
  }

  template <class T>
  __device__ __forceinline__ void store(void* matrix, int64_t row, int vector, const Channels<T>& channels) const {
    if (vector >= vectors) return;
    if (aligned) return __stcs(static_cast<uint4*>(matrix) + row * vectors + vector, pack(channels));
    T* to = static_cast<T*>(matrix) + row * width + vector;
    FF_EACH_CHANNEL if (k * vectors + vector < width) narrow(channels[k], to[k * vectors]);
  }

  // Row 0 or 1 of the gate, which is held in the accumulator's type.
  template <class T>
  __device__ __forceinline__ Channels<T> load_gate(const void* gate, int row, int vector) const {
    const Acc<T>* from = static_cast<const Acc<T>*>(gate) + row * width;
    Channels<T> channels = {};
    if (vector >= vectors) return channels;
    if (aligned) return load_wide<T>(from + vector * kPerLane<T>);
    FF_EACH_CHANNEL if (k * vectors + vector < width) channels[k] = __ldg(from + k * vectors + vector);
    return channels;
  }

  // A lane's channels stored unrounded, at a 16-byte boundary.
  template <class T>
  static __device__ __forceinline__ Channels<T> load_wide(const Acc<T>* from) {
    using A = Acc<T>;
    Channels<T> channels;
    FF_UNROLL for (int part = 0; part < kPerLane<T> / kPerLane<A>; ++part) {
      const Channels<A> piece = unpack<A>(__ldg(reinterpret_cast<const uint4*>(from) + part));
      FF_UNROLL for (int k = 0; k < kPerLane<A>; ++k) channels[part * kPerLane<A> + k] = piece[k];
    }
    return channels;
  }

  template <class T>
  static __device__ __forceinline__ void store_wide(Acc<T>* to, const Channels<T>& channels) {
    using A = Acc<T>;
    FF_UNROLL for (int part = 0; part < kPerLane<T> / kPerLane<A>; ++part) {
      Channels<A> piece;
      FF_UNROLL for (int k = 0; k < kPerLane<A>; ++k) piece[k] = channels[part * kPerLane<A> + k];
      reinterpret_cast<uint4*>(to)[part] = pack(piece);
    }
  }

  // The whole warp must call these two.
  template <class A>
  __device__ __forceinline__ A sum_within_group(A value) const {
    for (int step = group / 2; step > 0; step /= 2) value += __shfl_xor_sync(kWarp, value, step);
    return value;
  }

  template <class A>
  __device__ __forceinline__ A sum_across_groups(A value) const {
    for (int step = group; step < 32; step *= 2) value += __shfl_xor_sync(kWarp, value, step);
    return value;
  }
};

}  // namespace
}  // namespace fastfagcn

// How the lanes of a warp share rows: a group of 4 to 32 lanes takes a row, 16 bytes to a lane.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <initializer_list>

#include "cuda/runtime.cuh"

namespace fastfagcn {
namespace {

template <class T>
constexpr int kPerLane = 16 / sizeof(T);
template <class T>
constexpr bool kKeptAsIs = std::is_same_v<Kept<T>, T>;

__device__ __forceinline__ float widen(float value) { return value; }
__device__ __forceinline__ double widen(double value) { return value; }
__device__ __forceinline__ float widen(BFloat16 value) { return __uint_as_float(unsigned{value.bits} << 16); }
__device__ __forceinline__ float widen(Float16 value) { return __half2float(__ushort_as_half(value.bits)); }
__device__ __forceinline__ void narrow(float value, float& to) { to = value; }
__device__ __forceinline__ void narrow(double value, double& to) { to = value; }
__device__ __forceinline__ void narrow(float value, BFloat16& to) {
  const auto rounded = __float2bfloat16_rn(value);
  memcpy(&to.bits, &rounded, sizeof to.bits);  // CUDA 12.0 has no __bfloat16_as_ushort for sm_75
}
__device__ __forceinline__ void narrow(float value, Float16& to) {
  to.bits = __half_as_ushort(__float2half_rn(value));
}

// One lane's channels of a row, widened for arithmetic.
template <class T>
struct Channels {
  Acc<T> of[kPerLane<T>];

  __device__ __forceinline__ Acc<T>& operator[](int k) { return of[k]; }
  __device__ __forceinline__ Acc<T> operator[](int k) const { return of[k]; }

  __device__ __forceinline__ void add(Acc<T> factor, const Channels& other) {
    FF_UNROLLED(k, kPerLane<T>) of[k] += factor * other[k];
  }

  __device__ __forceinline__ Channels times(Acc<T> factor) const {
    Channels product;
    FF_UNROLLED(k, kPerLane<T>) product[k] = factor * of[k];
    return product;
  }

  __device__ __forceinline__ Acc<T> dot(const Channels& other) const {
    Acc<T> sum = 0;
    FF_UNROLLED(k, kPerLane<T>) sum += of[k] * other[k];
    return sum;
  }
};

__device__ __forceinline__ unsigned word_of(uint4 bytes, int index) {
  return index == 0 ? bytes.x : index == 1 ? bytes.y : index == 2 ? bytes.z : bytes.w;
}

template <class T>
__device__ __forceinline__ Channels<T> unpack(uint4 bytes) {
  Channels<T> channels;
  FF_UNROLLED(k, kPerLane<T>) {
    if constexpr (sizeof(T) == 8)
      channels[k] = __hiloint2double(word_of(bytes, 2 * k + 1), word_of(bytes, 2 * k));
    else if constexpr (sizeof(T) == 4) channels[k] = __uint_as_float(word_of(bytes, k));
    else channels[k] = widen(T{uint16_t(word_of(bytes, k / 2) >> k % 2 * 16)});
  }
  return channels;
}

template <>
__device__ __forceinline__ Channels<BFloat16> unpack(uint4 bytes) {
  using T = BFloat16;
  Channels<T> channels;  // one instruction for each channel
  FF_UNROLLED(k, kPerLane<T>)
    channels[k] = __uint_as_float(k % 2 ? word_of(bytes, k / 2) & 0xFFFF0000u : word_of(bytes, k / 2) << 16);
  return channels;
}

template <class T>
__device__ __forceinline__ uint4 pack(const Channels<T>& channels) {
  T elements[kPerLane<T>];
  FF_UNROLLED(k, kPerLane<T>) narrow(channels[k], elements[k]);
  uint4 bytes;
  memcpy(&bytes, elements, sizeof bytes);
  return bytes;
}

// A row is `vectors` runs of 16 bytes, in `tiles` of `group` lanes. When every matrix is `aligned`, a vector
// is adjacent channels. Otherwise a tile's channels are dealt to its vectors in turn, so that lanes read and
// write coalesced one element at a time, and the gathered matrix is first copied to that layout.
struct RowLayout {
  int width, vectors, group, group_shift, tiles;
  bool aligned;

  RowLayout(int width, int per_lane, int widest_group, std::initializer_list<const void*> matrices)
      : width(width),
        vectors(int(ceil_div(width, per_lane))),
        group(4),
        group_shift(2),
        aligned(width % per_lane == 0) {
    while (group < smaller(vectors, widest_group)) group *= 2, ++group_shift;
    tiles = int(ceil_div(vectors, group));
    for (const void* matrix : matrices) aligned &= uintptr_t(matrix) % 16 == 0;
  }

  __device__ __forceinline__ int lane() const { return threadIdx.x & (group - 1); }
  __device__ __forceinline__ int64_t group_index() const { return thread_index() >> group_shift; }
  __device__ __forceinline__ int vector_in_tile() const { return blockIdx.y * group + lane(); }

  template <class T>
  __device__ __forceinline__ int channel(int vector, int k) const {
    if (aligned) return vector * kPerLane<T> + k;
    const int tile_start = vector & -group;
    return tile_start * kPerLane<T> + k * smaller(group, vectors - tile_start) + vector - tile_start;
  }

  // A lane's 16 bytes, not yet waited for. A negative row, and channels past a row's end, read as zero.
  // `kOnce` marks data that should not displace gathered rows.
  template <class T, bool kOnce = true>
  __device__ __forceinline__ uint4 fetch(const void* matrix, int64_t row, int vector) const {
    uint4 bytes = {};
    const bool exists = row >= 0 && vector < vectors;
    if (aligned) {
      const auto* all = static_cast<const uint4*>(matrix);
      if (exists) bytes = kOnce ? __ldcs(all + row * vectors + vector) : __ldg(all + row * vectors + vector);
      return bytes;
    }
    T elements[kPerLane<T>] = {};
    FF_UNROLLED(k, kPerLane<T>)
      if (exists && channel<T>(vector, k) < width)
        elements[k] = static_cast<const T*>(matrix)[row * width + channel<T>(vector, k)];
    memcpy(&bytes, elements, sizeof bytes);
    return bytes;
  }

  template <class T, bool kOnce = true>
  __device__ __forceinline__ Channels<T> load(const void* matrix, int64_t row, int vector) const {
    return unpack<T>(fetch<T, kOnce>(matrix, row, vector));
  }

  template <class T>
  __device__ __forceinline__ void store(void* matrix, int64_t row, int vector,
                                        const Channels<T>& channels) const {
    if (row < 0 || vector >= vectors) return;
    if (aligned) return __stcs(static_cast<uint4*>(matrix) + row * vectors + vector, pack(channels));
    T* to = static_cast<T*>(matrix) + row * width;
    FF_UNROLLED(k, kPerLane<T>)
      if (channel<T>(vector, k) < width) narrow(channels[k], to[channel<T>(vector, k)]);
  }

  // A row of a matrix in the accumulator's type, such as the gate.
  template <class T>
  __device__ __forceinline__ Channels<T> load_sums(const void* matrix, int64_t row, int vector) const {
    Channels<T> channels = {};
    if (row < 0 || vector >= vectors) return channels;
    const Acc<T>* from = static_cast<const Acc<T>*>(matrix) + row * width;
    if (aligned) return load_wide<T>(from + vector * kPerLane<T>);
    FF_UNROLLED(k, kPerLane<T>)
      if (channel<T>(vector, k) < width) channels[k] = __ldg(from + channel<T>(vector, k));
    return channels;
  }

  // A row of a matrix of Kept<T>.
  template <class T>
  __device__ __forceinline__ Channels<T> load_kept(const void* matrix, int64_t row, int vector) const {
    return kKeptAsIs<T> ? load<T>(matrix, row, vector) : load_sums<T>(matrix, row, vector);
  }

  template <class T>
  __device__ __forceinline__ void store_kept(void* matrix, int64_t row, int vector,
                                             const Channels<T>& channels) const {
    kKeptAsIs<T> ? store(matrix, row, vector, channels) : store_sums(matrix, row, vector, channels);
  }

  template <class T>
  __device__ __forceinline__ void store_sums(void* matrix, int64_t row, int vector,
                                             const Channels<T>& channels) const {
    if (row < 0 || vector >= vectors) return;
    Acc<T>* to = static_cast<Acc<T>*>(matrix) + row * width;
    if (aligned) return store_wide(to + vector * kPerLane<T>, channels);
    FF_UNROLLED(k, kPerLane<T>)
      if (channel<T>(vector, k) < width) to[channel<T>(vector, k)] = channels[k];
  }

  // A lane's channels stored unrounded, at a 16-byte boundary.
  template <class T>
  static __device__ __forceinline__ Channels<T> load_wide(const Acc<T>* from) {
    using A = Acc<T>;
    Channels<T> channels;
    FF_UNROLLED(part, kPerLane<T> / kPerLane<A>) {
      const Channels<A> piece = unpack<A>(__ldg(reinterpret_cast<const uint4*>(from) + part));
      FF_UNROLLED(k, kPerLane<A>) channels[part * kPerLane<A> + k] = piece[k];
    }
    return channels;
  }

  template <class T>
  static __device__ __forceinline__ void store_wide(Acc<T>* to, const Channels<T>& channels) {
    using A = Acc<T>;
    FF_UNROLLED(part, kPerLane<T> / kPerLane<A>) {
      Channels<A> piece;
      FF_UNROLLED(k, kPerLane<A>) piece[k] = channels[part * kPerLane<A> + k];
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

// Rows of features, cut into tiles that fit the registers.
#pragma once
#include "cpu/cache.h"
#include "cpu/lanes.h"

namespace fastfagcn {
namespace {

constexpr int kTileVectors = kVectorBytes == 64 ? 8 : 4;  // two accumulators for each must stay in registers

enum class RowFit {
  kLines,   // whole vectors that straddle no more cache lines than they must
  kRagged,  // the last vector steps back to end with the row, and so repeats some channels
  kNarrow,  // less than one vector
};

// Where one head lies in the rows of a matrix.
struct Head {
  int width, index = 0, count = 1;
};

// `kVectors` vectors of every row, from one channel of a head on. Matrices of T and of its accumulator are
// cut alike.
// A tile may also hold `kWholeHeads` narrow heads, which then share the work of walking the edges.
template <class T, int kVectors, RowFit kFit, int kWholeHeads = 1, bool kIsRepeated = false>
class Tile {
  static constexpr int W = kLanes<T>;
  using V = Vec<T>;
  // Two vectors hold the even and the odd channels of one load, which halves the work of widening them.
  static constexpr bool kPaired = std::is_same_v<T, BFloat16> && kFit == RowFit::kLines && kVectors % 2 == 0;

 public:
  static constexpr int K = kVectors, kHeads = kWholeHeads;
  // The vectors of one head, and the heads in one vector.
  static constexpr int kPerHead = larger(K / kHeads, 1), kPerVector = larger(kHeads / K, 1);

  // A repeated tile stands for `repeats` of them side by side, each `kChannels` after the last.
  static constexpr bool kRepeats = kIsRepeated;
  static constexpr int kChannels = K * W;

  Tile(Head head, int first, int repeats = 1)
      : stride_(head.width * head.count),
        last_(smaller((K - 1) * W, head.width - first - W)),
        start_(head.width * head.index + first),
        slot_(first / W),
        repeats_(repeats),
        narrow_(kFit == RowFit::kNarrow ? head.width : 0) {}

  // The place of the tile's first vector among those of its head.
  FF_INLINE int slot() const { return slot_; }

  FF_INLINE int repeats() const { return kRepeats ? repeats_ : 1; }
  FF_INLINE int channels() const { return repeats() * kChannels; }

  // The tile in row 0 of a matrix, which may be absent.
  template <class E = T>
  FF_INLINE E* within(const void* matrix) const {
    return matrix ? static_cast<E*>(const_cast<void*>(matrix)) + start_ : nullptr;
  }

  FF_INLINE int64_t offset(int64_t row) const { return row * stride_; }

  // Knowing the end of the matrix can make a narrow row quicker to load.
  template <class E>
  FF_INLINE V get(const E* row, int k, [[maybe_unused]] const E* matrix_end = nullptr) const {
    if constexpr (kFit == RowFit::kNarrow) {
      return narrow_.load(row, matrix_end);
    } else if constexpr (!kPaired) {
      return load(row + channel(k));
    } else if constexpr (std::is_same_v<E, T>) {
      const Words pairs = read<Words>(row + k / 2 * 2 * W);
      return V(k % 2 ? pairs & 0xFFFF0000u : pairs << 16);
    } else {
      const V low = load(row + k / 2 * 2 * W), high = load(row + k / 2 * 2 * W + W);
      return k % 2 ? alternate_lanes<1>(low, high) : alternate_lanes<0>(low, high);
    }
  }

  template <class E>
  FF_INLINE void put(E* row, const V* vectors, [[maybe_unused]] bool streamed) const {
    if constexpr (kFit == RowFit::kNarrow) {
      narrow_.store(row, *vectors);
    } else if (kFit == RowFit::kLines && streamed) {
      FF_UNROLLED(i, K >> kPaired) stream(row + (i << kPaired) * W, stored<E>(vectors, i));
    } else {
      FF_UNROLLED(i, K >> kPaired) write(row + channel(i << kPaired), stored<E>(vectors, i));
    }
  }

  // Writes the sums as they are, to a matrix of their own type.
  FF_INLINE void put_unrounded(Acc<T>* row, const V* vectors) const {
    if constexpr (kFit == RowFit::kNarrow) narrow_.store(row, *vectors);
    else
      FF_UNROLLED(k, K) store(row + channel(k), in_order(vectors, k));
  }

  // Vector `k` with its channels in their own order.
  FF_INLINE V in_order(const V* vectors, int k) const {
    if constexpr (!kPaired) return vectors[k];
    const auto lanes = lane_numbers<V>();
    return shuffle(vectors[k & ~1], vectors[k | 1], lanes / 2 + lanes % 2 * W + k % 2 * W / 2);
  }

  // What each lane of vector `k` gets of `numbers`, which has one for each of the tile's heads.
  FF_INLINE V of_heads(const Acc<T>* numbers, int k) const {
#ifdef __AVX512F__
    if constexpr (kPerVector > 1)
      return permute(V(_mm512_castps256_ps512(read<__m256>(numbers))),
                     k * kPerVector + lane_numbers<V>() / (W / kPerVector));
#endif
    return splat(numbers[k / kPerHead]);
  }

  // Lanes that add up to the dot product of `left(k)` and `right(k)` over the tile's part of a head.
  template <class Left, class Right>
  FF_INLINE V dot(Left left, Right right, int head = 0) const {
    const int first = head * kPerHead / kPerVector;
    V sum = left(first + kPerHead - 1) * right(first + kPerHead - 1);
    if constexpr (kPerVector > 1) sum = lane_numbers<V>() / (W / kPerVector) == head % kPerVector ? sum : V{};
    if constexpr (kFit != RowFit::kLines) {
      const auto lanes = lane_numbers<V>();
      sum =
          (kFit == RowFit::kNarrow ? lanes < int(last_) + W : lanes >= (K - 1) * W - int(last_)) ? sum : V{};
    }
    FF_UNROLLED(k, kPerHead - 1) sum += left(first + k) * right(first + k);
    return sum;
  }

  // Asks for the tile's cache lines, or with `kStep` = 128 for the first of each pair.
  template <Keep kKeep = Keep::kLong, int kStep = 64, class E>
  FF_INLINE void fetch(const E* tile, int64_t elements_on) const {
    constexpr int kBytes = K * W * sizeof(E);
    const int64_t start = elements_on * int64_t{sizeof(E)};
    FF_UNROLLED(line, (kBytes + kStep - 1) / kStep) prefetch<kKeep>(tile, start + kStep * line);
    if constexpr (kFit != RowFit::kLines) prefetch<kKeep>(tile, start + (last_ + W) * int64_t{sizeof(E)} - 1);
  }

 private:
  int64_t stride_, last_;
  int start_, slot_, repeats_;
  Tail<T> narrow_;

  template <class E>
  static FF_INLINE auto stored(const V* vectors, int i) {
    if constexpr (!kPaired) return narrow(vectors[i], E{});
    else
      return round_to_bfloat16(vectors[2 * i]) >> 16 | (round_to_bfloat16(vectors[2 * i + 1]) & 0xFFFF0000u);
  }

  FF_INLINE int64_t channel(int k) const { return kFit == RowFit::kRagged && k == K - 1 ? last_ : k * W; }
};

// The target's and the source's half of a gate, as far as one tile reaches.
template <class A, class AnyTile>
struct GateTile {
  Vec<A> of[2][AnyTile::K];

  FF_INLINE void load(const AnyTile& tile, const A* gate) {
    FF_UNROLLED(k, AnyTile::K) of[0][k] = tile.get(gate, k), of[1][k] = tile.get(gate + tile.offset(1), k);
  }
};

template <class V>
FF_INLINE auto lanes_of(const V* vectors) {
  return [vectors](int k) FF_INLINED { return vectors[k]; };
}

template <class T>
int vectors_in(int width) {
  return int(ceil_div(width, kLanes<T>));
}

template <class T>
RowFit fit_of(int width) {
  const unsigned bytes = width * sizeof(T);
  if (width < kLanes<T>) return RowFit::kNarrow;
  return bytes % 64 == 0 || (bytes < 64 && (bytes & (bytes - 1)) == 0) ? RowFit::kLines : RowFit::kRagged;
}

template <class T, RowFit kFit, int K = kTileVectors, class Body>
FF_INLINE void with_tile(Head head, int first, Body& body) {
  if constexpr (K > 1)
    if (head.width - first <= (K - 1) * kLanes<T>) return with_tile<T, kFit, K - 1>(head, first, body);
  body(Tile<T, K, kFit>(head, first));
}

// Calls `body(tile)` for the tiles of a head, in order, from channel `first` on.
template <class T, class Body>
FF_INLINE void each_tile(Head head, Body body, int first = 0) {
  const RowFit fit = fit_of<T>(head.width);
  if (fit == RowFit::kNarrow) return body(Tile<T, 1, RowFit::kNarrow>(head, 0));
  for (; first < head.width; first += kTileVectors * kLanes<T>)
    if (fit == RowFit::kLines) with_tile<T, RowFit::kLines>(head, first, body);
    else with_tile<T, RowFit::kRagged>(head, first, body);
}

// The same, but with all tiles of full size as one that repeats. With only `kSums` = 1 accumulator for each
// vector, the registers hold twice as many.
template <class T, int kSums = 2, class Body>
FF_INLINE void each_repeated_tile(Head head, Body body) {
  const RowFit fit = fit_of<T>(head.width);
  int first = 0;
  const auto repeat = [&](auto vectors) FF_INLINED {
    constexpr int K = decltype(vectors)::value;
    const int repeats = (head.width - first) / (K * kLanes<T>);
    if (repeats * K <= kTileVectors) return;  // A lone tile is quicker without the loop.
    if (fit == RowFit::kLines) body(Tile<T, K, RowFit::kLines, 1, true>(head, first, repeats));
    else body(Tile<T, K, RowFit::kRagged, 1, true>(head, first, repeats));
    first += repeats * K * kLanes<T>;
  };
  if constexpr (kSums == 1 && kVectorBytes >= 32) repeat(std::integral_constant<int, 2 * kTileVectors>{});
  repeat(std::integral_constant<int, kTileVectors>{});
  each_tile<T>(head, body, first);
}

constexpr int kMostHeadsInATile = 8;

// How many heads go into one tile. More kinds of such tiles would lengthen the build for rarer cases.
template <class T>
int heads_in_a_tile(const Walk& walk) {
  if (!std::is_same_v<T, float>) return 1;
  const auto divides = [&](int heads) { return walk.heads % heads == 0; };
  constexpr bool kIsWide = kVectorBytes == 64;  // with twice as many registers, too
  if (kIsWide && 2 * walk.width == kLanes<T>) return divides(8) ? 8 : divides(4) ? 4 : 1;
  if (walk.width == kLanes<T>) return divides(4) ? 4 : divides(3) ? 3 : 1;
  if (walk.width == 2 * kLanes<T>) return kIsWide && divides(3) ? 3 : divides(2) ? 2 : 1;
  return 1;
}

// Calls `body(tile)` for the tiles of the `heads_in_a_tile` heads from `head` on. They repeat if the body
// says how many accumulators it has for each vector.
template <class T, int kSums = 0, class Body>
FF_INLINE void each_tile_of_heads(const Walk& walk, int head, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    const int heads = heads_in_a_tile<T>(walk);
    const Head together = {walk.width * heads, head / heads, walk.heads / heads};
    if constexpr (kVectorBytes == 64) {
      const int vectors = together.width / kLanes<T>;
      if (heads == 8) return body(Tile<T, 4, RowFit::kLines, 8>(together, 0));
      if (heads == 4 && vectors == 2) return body(Tile<T, 2, RowFit::kLines, 4>(together, 0));
      if (heads == 3 && vectors == 6) return body(Tile<T, 6, RowFit::kLines, 3>(together, 0));
    }
    if (heads == 4) return body(Tile<T, 4, RowFit::kLines, 4>(together, 0));
    if (heads == 3) return body(Tile<T, 3, RowFit::kLines, 3>(together, 0));
    if (heads == 2) return body(Tile<T, 4, RowFit::kLines, 2>(together, 0));
  }
  if constexpr (kSums > 0) each_repeated_tile<T, kSums>({walk.width, head, walk.heads}, body);
  else each_tile<T>({walk.width, head, walk.heads}, body);
}

template <class T>
int64_t row_bytes(const Walk& walk) {
  return int64_t{sizeof(T)} * walk.heads * walk.width;
}

}  // namespace
}  // namespace fastfagcn

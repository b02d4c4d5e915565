// Dropout on dense features, with the hash that edges use and an element's position as its id.
#pragma once
#include "cpu/simd.h"

namespace fastfagcn {
namespace {

template <class T>
void drop_elements(const DropElements& call) {
  using A = Acc<T>;
  using Ids = typename VectorOf<uint32_t, kLanes<T> * sizeof(uint32_t)>::type;
  constexpr int64_t kPiece = 1 << 14;
  const int64_t count = call.count;
  const A survivor = A(survivor_scale(call.dropout));
  const auto *x = static_cast<const T*>(call.x), *signs = static_cast<const T*>(call.signs),
             *base = static_cast<const T*>(call.base);
  auto* out = static_cast<T*>(call.out);
  Ids lanes;
  for (int lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = lane;
#pragma omp parallel for num_threads(count > 2 * kPiece ? call.executor.threads : 1)
  for (int64_t first = 0; first < count; first += kPiece) {
    Dropout dropout(call.seed, call.dropout);
    dropout.high += uint32_t(first >> 32);  // ids repeat after 2^32 elements
    const auto result = [&](int64_t at, auto get) FF_INLINED {
      Vec<T> values = get(x + at);
      if (signs) values = get(signs + at) <= 0 ? Vec<T>{} : values;
      // True is -1. It is negated as an integer, or a dropped element would change its sign.
      values *= __builtin_convertvector(-dropout.keeps(lanes + uint32_t(at)), Vec<T>) * survivor;
      return base ? values + get(base + at) : values;
    };
    const int64_t last = smaller(first + kPiece, count);
    int64_t at = first;
    for (; at + kLanes<T> <= last; at += kLanes<T>)
      store(out + at, result(at, [](const T* from) { return load(from); }));
    if (at == last) continue;
    const Tail<T> tail(int(last - at));
    tail.store(out + at, result(at, [&](const T* from) { return tail.load(from); }));
  }
}

}  // namespace
}  // namespace fastfagcn

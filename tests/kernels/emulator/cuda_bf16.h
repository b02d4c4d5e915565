#pragma once
#include "cuda_runtime.h"


inline uint16_t __float2bfloat16_rn(float value) {
  const auto bits = same_bits<uint32_t>(value);
  return std::isnan(value) ? 0x7FFF : uint16_t((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

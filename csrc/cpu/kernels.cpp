// Compiled once for each instruction set, into the namespace FF_ISA.
#include "cpu/aggregate.h"
#include "cpu/drop_elements.h"
#include "cpu/edge_dot.h"

namespace fastfagcn::FF_ISA {

// Heads of eight floats, as GAT has, fill only half a vector of AVX-512. In AVX2, four of them share a tile.
[[maybe_unused]] static bool suits_avx2(const Walk& walk) {
  return walk.dtype == Dtype::kFloat32 && walk.width == 8 && walk.heads % 4 == 0;
}

const Kernels kKernels = {
    [](const Aggregate& call, Allocator& allocator) {
#ifdef __AVX512F__
      if (suits_avx2(call)) return avx2::kKernels.aggregate(call, allocator);
#endif
      with_dtype(call.dtype, [&](auto type) { aggregate<decltype(type)>(call, allocator); });
    },
    [](const EdgeDot& call, Allocator& allocator) {
#ifdef __AVX512F__
      if (suits_avx2(call)) return avx2::kKernels.edge_dot(call, allocator);
#endif
      with_dtype(call.dtype, [&](auto type) { edge_dot<decltype(type)>(call, allocator); });
    },
    [](const DropElements& call, Allocator&) {
      with_dtype(call.dtype, [&](auto type) { drop_elements<decltype(type)>(call); });
    },
};

}  // namespace fastfagcn::FF_ISA

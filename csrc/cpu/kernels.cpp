// Compiled once for each instruction set, into the namespace FF_ISA.
#include "cpu/aggregate.h"
#include "cpu/drop_elements.h"
#include "cpu/edge_dot.h"

namespace fastfagcn::FF_ISA {

const Kernels kKernels = {
    [](const Aggregate& call, Allocator& allocator) {
      with_dtype(call.dtype, [&](auto type) { aggregate<decltype(type)>(call, allocator); });
    },
    [](const EdgeDot& call, Allocator& allocator) {
#ifdef __AVX512F__
      // A product over eight floats would leave half of each vector unused here.
      if (call.dtype == Dtype::kFloat32 && call.width == 8 && call.heads % 4 == 0)
        return avx2::kKernels.edge_dot(call, allocator);
#endif
      with_dtype(call.dtype, [&](auto type) { edge_dot<decltype(type)>(call, allocator); });
    },
    [](const DropElements& call, Allocator&) {
      with_dtype(call.dtype, [&](auto type) { drop_elements<decltype(type)>(call); });
    },
};

}  // namespace fastfagcn::FF_ISA

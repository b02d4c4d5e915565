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
      with_dtype(call.dtype, [&](auto type) { edge_dot<decltype(type)>(call, allocator); });
    },
    [](const DropElements& call, Allocator&) {
      with_dtype(call.dtype, [&](auto type) { drop_elements<decltype(type)>(call); });
    },
};

}  // namespace fastfagcn::FF_ISA

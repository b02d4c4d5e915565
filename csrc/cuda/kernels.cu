#include "cuda/aggregate.cuh"
#include "cuda/edge_dot.cuh"

namespace fastfagcn::gpu {

const Kernels kKernels = {
    [](const Aggregate& call, Allocator& allocator) {
      check(cudaSetDevice(call.executor.device));
      with_dtype(call.dtype, [&](auto type) { aggregate<decltype(type)>(call, allocator); });
    },
    [](const EdgeDot& call, Allocator&) {
      check(cudaSetDevice(call.executor.device));
      with_dtype(call.dtype, [&](auto type) { edge_dot<decltype(type)>(call); });
    },
};

}  // namespace fastfagcn::gpu

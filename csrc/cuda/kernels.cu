#ifndef FF_FLIGHT
#define FF_FLIGHT 4
#endif
#ifndef FF_LOAD_TERM
#define FF_LOAD_TERM __ldg
#endif
#ifndef FF_B4
#define FF_B4 8
#define FF_B2 6
#endif
#ifndef FF_LOAD_ROW
#define FF_LOAD_ROW __ldg
#endif
#include "cuda/aggregate.cuh"
#include "cuda/edge_dot.cuh"

namespace fastfagcn::gpu {

const Kernels kKernels = {
    [](const Aggregate& call, Allocator& allocator) {
      check(cudaSetDevice(call.place.device));
      with_dtype(call.dtype, [&](auto type) { aggregate<decltype(type)>(call, allocator); });
    },
    [](const EdgeDot& call, Allocator&) {
      check(cudaSetDevice(call.place.device));
      with_dtype(call.dtype, [&](auto type) { edge_dot<decltype(type)>(call); });
    },
};

}  // namespace fastfagcn::gpu

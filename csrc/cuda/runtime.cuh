// Launching and error handling. The tests' emulator supplies its own FF_LAUNCH.
#pragma once
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common.h"

#ifndef FF_LAUNCH
#define FF_LAUNCH(kernel, grid, threads, stream, ...) kernel<<<grid, threads, 0, stream>>>(__VA_ARGS__)
#endif

namespace fastfagcn {
namespace {

constexpr int kThreads = 128;
constexpr unsigned kWarp = 0xFFFFFFFFu;

inline void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// Runs `kernel` on at least `threads` threads for each of `tiles`.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t threads, int tiles, Executor executor,
            const Arguments&... arguments) {
  if (threads == 0) return;
  const dim3 grid(unsigned(ceil_div(threads, kThreads)), unsigned(tiles));
  FF_LAUNCH(kernel, grid, kThreads, static_cast<cudaStream_t>(executor.stream), arguments...);
  check(cudaGetLastError());
}

__device__ __forceinline__ int64_t thread_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

}  // namespace
}  // namespace fastfagcn

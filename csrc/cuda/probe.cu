#include <cuda_runtime.h>

#include "cuda/probe.h"

namespace fastfagcn::gpu {
namespace {

// It is compiled for the same architectures as the real kernels, so it loads wherever they do.
__global__ void nothing() {}

}  // namespace

const char* probe(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);  // fails if the driver is too old for this CUDA
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, nothing);  // loads the code
  cudaGetLastError();  // or the next launch, on another GPU, would report this error
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace fastfagcn::gpu

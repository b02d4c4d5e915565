// Whether the CUDA code of this build can run on a GPU.
#pragma once

namespace fastfagcn::gpu {

// CUDA's description of what is wrong, or "". It selects the GPU, but uses no stream and no memory.
const char* probe(int device);

}  // namespace fastfagcn::gpu

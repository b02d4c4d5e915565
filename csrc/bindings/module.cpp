#include "bindings/python.h"
#include "cuda/probe.h"

PYBIND11_MODULE(_native, module) {
  module.doc() = "Native kernels. They trust their arguments: call them through fastfagcn.kernels.";
  // The version of the interface with Python. Raise it here and in fastfagcn/kernels/native.py whenever an
  // older build would misread a call.
  module.attr("INTERFACE") = 1;
  fastfagcn::bind_kernels(module);
  fastfagcn::bind_sort_edges(module);
  fastfagcn::bind_memory(module);
  fastfagcn::bind_sampler(module);
#ifndef _OPENMP
  module.attr("LACKS_OPENMP") = true;
#endif
  // CMakeLists.txt words these two: why an nvcc that it found went unused, and what the one it used built.
  module.attr("NVCC_PROBLEM") = FF_NVCC_PROBLEM;
#ifdef FF_CUDA_BUILD
  module.attr("CUDA_BUILD") = FF_CUDA_BUILD;
  module.def("probe_gpu", fastfagcn::gpu::probe);
#endif
}

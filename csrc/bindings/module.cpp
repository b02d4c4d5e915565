#include "bindings/python.h"

PYBIND11_MODULE(_native, module) {
  module.doc() = "Native kernels. They trust their arguments: call them through fastfagcn.kernels.";
  fastfagcn::bind_kernels(module);
  fastfagcn::bind_sort_edges(module);
  fastfagcn::bind_memory(module);
  fastfagcn::bind_sampler(module);
}

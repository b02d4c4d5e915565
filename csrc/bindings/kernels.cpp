// `KERNELS` maps "cuda" and the instruction sets that this processor has, best first, to objects with the
// methods of fastfagcn.kernels.interface.Kernels.
#include "bindings/python.h"

namespace fastfagcn {
namespace {

// The fields of fastfagcn.kernels.interface.Direction, in order.
Adjacency to_adjacency(const py::tuple& direction) {
  const auto number = [&](int field) { return direction[field].cast<int32_t>(); };
  const Item* work = address<Item>(direction[3]);
  return {address<int32_t>(direction[0]),
          address<int32_t>(direction[1]),
          address<int32_t>(direction[2]),
          work,
          work + number(7),
          number(4),
          number(5),
          number(6),
          number(7),
          number(8),
          number(9),
          direction[10].cast<bool>(),
          address<double>(direction[11]),
          address<double>(direction[12])};
}

// The fields of fastfagcn.kernels.interface.Walk, in order.
Walk to_walk(const py::tuple& walk, Place place) {
  return {to_adjacency(walk[0]), Dtype(walk[1].cast<int>()), walk[2].cast<int32_t>(),
          address(walk[3]),      address(walk[4]),           address(walk[5]),
          address(walk[6]),      address<int64_t>(walk[7]),  walk[8].cast<double>(),
          walk[9].cast<int>(),   walk[10].cast<bool>(),      place};
}

using Tensor = py::handle;

void forward(const Kernels& kernels, py::tuple place, py::tuple walk, Tensor gate, Tensor bias, Tensor x0,
             Tensor eps_tensor, double eps, Tensor out, Tensor slopes) {
  Host host(place);
  call_unlocked(kernels.aggregate,
                Aggregate{to_walk(walk, host.place), false, address(gate), address(bias), address(x0),
                          address(eps_tensor), eps, address(out), address(slopes), nullptr, nullptr, nullptr},
                host);
}

void backward(const Kernels& kernels, py::tuple place, py::tuple walk, Tensor gate, Tensor x0,
              Tensor eps_tensor, double eps, Tensor x, Tensor slopes, Tensor grad_x, Tensor grad_x0,
              Tensor grad_parameters) {
  Host host(place);
  call_unlocked(kernels.aggregate,
                Aggregate{to_walk(walk, host.place), true, address(gate), nullptr, address(x0),
                          address(eps_tensor), eps, address(grad_x), address(slopes), address(x),
                          address(grad_x0), address(grad_parameters)},
                host);
}

void edge_dot(const Kernels& kernels, py::tuple place, py::tuple walk, Tensor left, Tensor out) {
  Host host(place);
  call_unlocked(kernels.edge_dot, EdgeDot{to_walk(walk, host.place), address(left), address(out)}, host);
}

void drop_elements(const Kernels& kernels, py::tuple place, int dtype, int64_t count, Tensor x, Tensor seed,
                   double dropout, Tensor out) {
  if (!kernels.drop_elements) throw py::type_error("drop_elements runs on the CPU only");
  Host host(place);
  call_unlocked(kernels.drop_elements,
                DropElements{Dtype(dtype), count, address(x), address<int64_t>(seed), dropout, address(out),
                             host.place},
                host);
}

}  // namespace

void bind_kernels(py::module_& module) {
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def("forward", forward)
      .def("backward", backward)
      .def("edge_dot", edge_dot)
      .def("drop_elements", drop_elements);
  py::dict available;
#ifdef FF_WITH_X86
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    available["avx512"] = avx512::kKernels;
  if (has_avx2) available["avx2"] = avx2::kKernels;
#endif
  available["baseline"] = baseline::kKernels;
#ifdef FF_WITH_CUDA
  available["cuda"] = gpu::kKernels;
#endif
  module.attr("KERNELS") = available;
}

}  // namespace fastfagcn

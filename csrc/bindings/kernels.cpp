// `KERNELS` maps "cuda" and the instruction sets that this processor has, best first, to objects with the
// methods of fastfagcn.kernels.interface.Kernels.
#include "bindings/python.h"

namespace fastfagcn {
namespace {

void read_adjacency(py::handle from, Adjacency& to) {
  FF_COPY(offsets), FF_COPY(neighbors), FF_COPY(edge_ids);
  FF_COPY(rows), FF_COPY(columns), FF_COPY(edges);
  FF_COPY(num_hubs), FF_COPY(num_chunks), FF_COPY(longest), FF_COPY(ordered);
  to.hubs = address<Item>(FF_FIELD(from, work));
  to.items = to.hubs + to.num_hubs;
}

void read_walk(py::handle from, Executor executor, Walk& to) {
  read_adjacency(FF_FIELD(from, adjacency), to.adjacency);
  FF_COPY(row_scale), FF_COPY(column_scale), FF_COPY(row_terms), FF_COPY(column_terms);
  FF_COPY(backward), FF_COPY(dtype), FF_COPY(batch), FF_COPY(heads), FF_COPY(width), FF_COPY(gathered);
  FF_COPY(gate_kind), FF_COPY(negative_slope), FF_COPY(softmax_terms), FF_COPY(edge_scores);
  FF_COPY(weights), FF_COPY(weights_are_listed), FF_COPY(seed), FF_COPY(dropout);
  FF_COPY(tile_bytes), FF_COPY(core_cache_bytes), FF_COPY(streamed);
  to.executor = executor;
}

void aggregate(const Kernels& kernels, py::handle executor, py::handle from) {
  Host host(executor);
  Aggregate to;
  read_walk(FF_FIELD(from, walk), host.executor, to);
  FF_COPY(out), FF_COPY(slopes), FF_COPY(gate), FF_COPY(bias);
  FF_COPY(x0), FF_COPY(eps_tensor), FF_COPY(eps);
  FF_COPY(x), FF_COPY(grad_x0), FF_COPY(grad_parameters), FF_COPY(earlier_grad_x0), FF_COPY(x0_is_x);
  FF_COPY(row_scores), FF_COPY(column_scores), FF_COPY(grad_row_scores), FF_COPY(grad_column_scores);
  FF_COPY(grad_edge_scores), FF_COPY(unrounded_out), FF_COPY(saved_out), FF_COPY(saved_softmax_terms);
  to.has_given_scores =
      to.gate_kind != GateKind::kNone && !to.gate && !FF_FIELD(FF_FIELD(from, walk), row_terms).is_none();
  call_unlocked(kernels.aggregate, to, host);
}

void edge_dot(const Kernels& kernels, py::handle executor, py::handle from) {
  Host host(executor);
  EdgeDot to;
  read_walk(FF_FIELD(from, walk), host.executor, to);
  FF_COPY(left), FF_COPY(out), FF_COPY(of_slopes);
  call_unlocked(kernels.edge_dot, to, host);
}

using Tensor = py::handle;

void drop_elements(const Kernels& kernels, py::handle executor, int dtype, int64_t count, Tensor x,
                   Tensor signs, Tensor base, Tensor seed, double dropout, Tensor out) {
  if (!kernels.drop_elements) throw py::type_error("drop_elements runs on the CPU only");
  Host host(executor);
  call_unlocked(kernels.drop_elements,
                DropElements{Dtype(dtype), count, address(x), address(signs), address(base),
                             address<int64_t>(seed), dropout, address(out), host.executor},
                host);
}

}  // namespace

void bind_kernels(py::module_& module) {
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def("aggregate", aggregate)
      .def("edge_dot", edge_dot)
      .def("drop_elements", drop_elements);
  py::dict available;
#ifdef FF_WITH_X86
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
#ifdef FF_WITH_AVX512
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    available["avx512"] = avx512::kKernels;
#endif
  if (has_avx2) available["avx2"] = avx2::kKernels;
#endif
  available["baseline"] = baseline::kKernels;
#ifdef FF_WITH_CUDA
  available["cuda"] = gpu::kKernels;
#endif
  module.attr("KERNELS") = available;
}

}  // namespace fastfagcn

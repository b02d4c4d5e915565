// `EDGE_SORTERS` maps a device type to the sorter that fastfagcn/kernels/sort_edges.py calls.
#include "sort_edges.h"

#include "bindings/python.h"

namespace fastfagcn {
namespace {

EdgeList to_edge_list(py::handle edge_index, int32_t sources, int32_t targets) {
  const py::tuple strides = edge_index.attr("stride")();
  return {address(edge_index),
          edge_index.attr("itemsize").cast<int>() == 8,
          edge_index.attr("size")(1).cast<int64_t>(),
          strides[0].cast<int64_t>(),
          strides[1].cast<int64_t>(),
          sources,
          targets};
}

py::tuple survey(const EdgeSorter& sorter, py::handle executor, py::handle edge_index, int32_t sources,
                 int32_t targets) {
  Host host(executor);
  const EdgeList edges = to_edge_list(edge_index, sources, targets);
  const EdgeSurvey counts = call_unlocked(sorter.survey, edges, host.executor, host);
  return py::make_tuple(counts.out_of_range, counts.loops);
}

py::dict sort(const EdgeSorter& sorter, py::handle executor, py::handle edge_index, int32_t sources,
              int32_t targets, int32_t dropped_loops, int32_t added_loops, py::handle incoming,
              py::handle outgoing, py::handle degree_scale) {
  Host host(executor);
  const SortEdges call = {to_edge_list(edge_index, sources, targets),
                          dropped_loops,
                          added_loops,
                          to_csr(incoming),
                          to_csr(outgoing),
                          address<double>(degree_scale)};
  const GraphTraits traits = call_unlocked(sorter.sort, call, host.executor, host);
  using namespace py::literals;
  return py::dict("longest_incoming"_a = traits.longest_incoming,
                  "longest_outgoing"_a = traits.longest_outgoing, "is_symmetric"_a = !traits.asymmetric,
                  "has_duplicates"_a = traits.has_duplicates != 0);
}

}  // namespace

void bind_sort_edges(py::module_& module) {
  py::class_<EdgeSorter>(module, "EdgeSorter", py::module_local()).def("survey", survey).def("sort", sort);
  py::dict available;
  available["cpu"] = cpu::kEdgeSorter;
#ifdef FF_WITH_CUDA_SORT
  available["cuda"] = gpu::kEdgeSorter;
#endif
  module.attr("EDGE_SORTERS") = available;
}

}  // namespace fastfagcn

// The calls that fastfagcn/sampling/ makes. All tensors are contiguous and on the host.
#include "cpu/sampler.h"

#include "bindings/python.h"

namespace fastfagcn {
namespace {

using Tensor = py::handle;

int64_t length(Tensor tensor) { return tensor.attr("numel")().cast<int64_t>(); }

cpu::Rows to_rows(py::handle from) {
  cpu::Rows to;
  FF_COPY(neighbors), FF_COPY(edge_ids), FF_COPY(starts), FF_COPY(lengths);
  to.count = length(FF_FIELD(from, lengths));
  return to;
}

void place_ends(Tensor sources, Tensor targets, int64_t first_id, bool both_ways, bool keeps_loops,
                int32_t first, int32_t last, Tensor cursors, Tensor neighbors, Tensor edge_ids, int threads) {
  const cpu::EdgeBlock edges = {address<int32_t>(sources),
                                address<int32_t>(targets),
                                length(sources),
                                first_id,
                                both_ways,
                                keeps_loops};
  call_unlocked(cpu::place_ends, edges, first, last, address<int64_t>(cursors), address<int32_t>(neighbors),
                address<int32_t>(edge_ids), threads);
}

void drop_repeats(py::handle rows, int32_t num_nodes, int threads) {
  call_unlocked(cpu::drop_repeats, to_rows(rows), num_nodes, threads);
}

void drop_pairs(py::handle rows, Tensor pairs) {
  call_unlocked(cpu::drop_pairs, to_rows(rows), address<int64_t>(pairs), length(pairs));
}

void draw_neighbors(py::handle rows, Tensor streams, uint64_t seed, bool replace, py::handle drawn,
                    int threads) {
  call_unlocked(cpu::draw_neighbors, to_rows(rows), address<int32_t>(streams), seed, replace, to_rows(drawn),
                threads);
}

int32_t relabel(Tensor ids, Tensor nodes, int32_t known) {
  return call_unlocked(cpu::relabel, address<int32_t>(ids), length(ids), address<int32_t>(nodes), known,
                       int32_t(length(nodes)));
}

int32_t transpose(py::handle from, py::handle to) {
  const auto rows = [](py::handle csr) { return int32_t(length(FF_FIELD(csr, offsets)) - 1); };
  return call_unlocked(cpu::transpose, to_csr(from), rows(from), rows(to), to_csr(to));
}

}  // namespace

void bind_sampler(py::module_& module) {
  module.def("place_ends", place_ends);
  module.def("drop_repeats", drop_repeats);
  module.def("drop_pairs", drop_pairs);
  module.def("draw_neighbors", draw_neighbors);
  module.def("relabel", relabel);
  module.def("transpose", transpose);
}

}  // namespace fastfagcn

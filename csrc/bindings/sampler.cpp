// The calls that fastfagcn/sampling/ makes. All tensors are contiguous and on the host.
#include "cpu/sampler.h"

#include "bindings/python.h"

namespace fastfagcn {
namespace {

using Tensor = py::handle;

int64_t length(Tensor tensor) { return tensor.attr("numel")().cast<int64_t>(); }

cpu::Rows to_rows(Tensor neighbors, Tensor starts, Tensor lengths) {
  return {address<int32_t>(neighbors), address<int64_t>(starts), address<int32_t>(lengths), length(lengths)};
}

void place_ends(Tensor sources, Tensor targets, int32_t first, int32_t last, Tensor cursors, Tensor neighbors,
                int threads) {
  const cpu::EdgeBlock edges = {address<int32_t>(sources), address<int32_t>(targets), length(sources)};
  call_unlocked(cpu::place_ends, edges, first, last, address<int64_t>(cursors), address<int32_t>(neighbors),
                threads);
}

void drop_repeats(Tensor neighbors, Tensor starts, Tensor lengths, int threads) {
  call_unlocked(cpu::drop_repeats, to_rows(neighbors, starts, lengths), int32_t(length(lengths)), threads);
}

void draw_neighbors(Tensor neighbors, Tensor starts, Tensor lengths, Tensor nodes, uint64_t seed,
                    Tensor slots, Tensor drawn, int threads) {
  call_unlocked(cpu::draw_neighbors, to_rows(neighbors, starts, lengths), address<int32_t>(nodes), seed,
                address<int64_t>(slots), address<int32_t>(drawn), threads);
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
  module.def("draw_neighbors", draw_neighbors);
  module.def("relabel", relabel);
  module.def("transpose", transpose);
}

}  // namespace fastfagcn

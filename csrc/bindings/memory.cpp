// Comparing host memory, to recognise a graph by its contents.
#include <algorithm>
#include <cstring>

#include "bindings/python.h"

namespace fastfagcn {
namespace {

// Several times as fast as torch.equal.
bool same_bytes(uintptr_t first, uintptr_t second, int64_t bytes, int threads) {
  constexpr int64_t kPiece = 1 << 18;
  const auto *a = reinterpret_cast<const char*>(first), *b = reinterpret_cast<const char*>(second);
  if (bytes > 0 && std::memcmp(a, b, std::min(bytes, kPiece))) return false;
  if (bytes <= kPiece) return true;
  bool same = true;
#pragma omp parallel for num_threads(threads) reduction(&& : same)
  for (int64_t start = kPiece; start < bytes; start += kPiece)
    same = same && !std::memcmp(a + start, b + start, std::min(bytes - start, kPiece));
  return same;
}

}  // namespace

void bind_memory(py::module_& module) {
  module.def("same_bytes", same_bytes, py::call_guard<py::gil_scoped_release>());
}

}  // namespace fastfagcn

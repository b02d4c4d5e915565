// Host memory: comparing it, and choosing its pages.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "bindings/python.h"

namespace fastfagcn {
namespace {

// Recognises a graph by its contents, several times as fast as torch.equal.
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

// Only advice, so a system without huge pages ignores it. It covers no byte outside the tensor.
void advise_huge_pages([[maybe_unused]] uintptr_t start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace

void bind_memory(py::module_& module) {
  module.def("advise_huge_pages", advise_huge_pages);
  module.def("same_bytes", same_bytes, py::call_guard<py::gil_scoped_release>());
}

}  // namespace fastfagcn

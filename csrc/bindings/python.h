// What the bindings share. The module does not link libtorch: it asks a tensor for its address, and nothing
// more.
#pragma once
#include <pybind11/pybind11.h>

#include <cstdlib>
#include <memory>

#include "kernels.h"

namespace fastfagcn {

namespace py = pybind11;

// The address of a tensor's data, or null for None.
template <class T = void>
T* address(py::handle tensor) {
  static const py::handle method = py::str("data_ptr").release();
  if (tensor.is_none()) return nullptr;
  const auto start = tensor.attr(method)().cast<uintptr_t>();
  if (!start && tensor.attr("numel")().cast<int64_t>())
    throw py::value_error("a tensor has no memory to read");
  return reinterpret_cast<T*>(start);
}

// A call's `place` argument: (threads, GPU index or -1, stream, a function from bytes to a new tensor).
class Host final : public Allocator {
 public:
  explicit Host(const py::tuple& place)
      : place{place[0].cast<int>(), place[1].cast<int>(),
              reinterpret_cast<void*>(place[2].cast<uintptr_t>())},
        make_buffer_(place[3]) {}

  char* allocate(size_t bytes) override {
    if (place.device < 0 &&
        bytes <= kSmallBytes) {  // a call into Python would be a tenth of a small graph's time
      small_.reset(static_cast<char*>(std::aligned_alloc(64, (bytes / 64 + 1) * 64)));
      if (small_) return small_.get();
    }
    py::gil_scoped_acquire locked;
    buffer_ = make_buffer_(bytes);
    return address<char>(buffer_);
  }

  const Place place;

 private:
  static constexpr size_t kSmallBytes = 1 << 18;
  py::object make_buffer_, buffer_;
  std::unique_ptr<char, void (*)(void*)> small_{nullptr, std::free};
};

void bind_kernels(py::module_& module);
void bind_sort_edges(py::module_& module);
void bind_memory(py::module_& module);
void bind_sampler(py::module_& module);

}  // namespace fastfagcn

// What the bindings share. The module does not link libtorch: it asks a tensor for its address, and nothing
// more.
#pragma once
#include <pybind11/pybind11.h>

#include <memory>
#include <utility>

#include "kernels.h"
#include "sort_edges.h"

namespace fastfagcn {

namespace py = pybind11;

// The address of a tensor's data, or null for None.
template <class T = void>
T* address(py::handle tensor) {
  static const py::handle method = py::str("data_ptr").release();
  if (tensor.is_none()) return nullptr;
  // A call has a dozen tensors, and this spares making a bound method for each.
  const auto number =
      py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), method.ptr()));
  if (!number) throw py::error_already_set();
  void* const start = PyLong_AsVoidPtr(number.ptr());
  if (!start && PyErr_Occurred()) throw py::error_already_set();
  if (!start && tensor.attr("numel")().cast<int64_t>())
    throw py::value_error("a tensor has no memory to read");
  return static_cast<T*>(start);
}

inline Csr to_csr(const py::tuple& arrays) {
  return {address<int32_t>(arrays[0]), address<int32_t>(arrays[1]), address<int32_t>(arrays[2])};
}

// The arguments are read from their tensors before the lock is given up.
template <class Function, class... Arguments>
auto call_unlocked(Function function, Arguments&&... arguments) {
  py::gil_scoped_release unlocked;
  return function(std::forward<Arguments>(arguments)...);
}

// A call's `place` argument: (threads, GPU index or -1, stream, a function from bytes to a new tensor).
class Host final : public Allocator {
 public:
  explicit Host(const py::tuple& place)
      : place{place[0].cast<int>(), place[1].cast<int>(),
              reinterpret_cast<void*>(place[2].cast<uintptr_t>())},
        make_buffer_(place[3]) {}

  char* allocate(size_t bytes) override {
    if (place.device < 0 && bytes <= kSmallBytes) {  // an allocation would be a tenth of a small graph's time
      thread_local const std::unique_ptr<Small> small(new Small);
      return small->bytes;
    }
    py::gil_scoped_acquire locked;
    buffer_ = make_buffer_(bytes);
    return address<char>(buffer_);
  }

  const Place place;

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kSmallBytes = 1;  // every block then has its exact size, and an overrun shows
#else
  static constexpr size_t kSmallBytes = 1 << 18;
#endif
  struct alignas(64) Small {
    char bytes[kSmallBytes];
  };
  py::object make_buffer_, buffer_;
};

void bind_kernels(py::module_& module);
void bind_sort_edges(py::module_& module);
void bind_memory(py::module_& module);
void bind_sampler(py::module_& module);

}  // namespace fastfagcn

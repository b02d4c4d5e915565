// What the bindings share. The module does not link libtorch: it asks a tensor for its address, and nothing
// more.
#pragma once
#include <pybind11/pybind11.h>

#include <memory>
#include <type_traits>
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

template <class T>
void convert(py::handle from, T& to) {
  if constexpr (std::is_pointer_v<T>) to = address<std::remove_pointer_t<T>>(from);
  else if constexpr (std::is_enum_v<T>) to = T(from.cast<int>());
  else to = from.cast<T>();
}

// Finds a field of a NamedTuple by its name once, and from then on by its place. A call reads about sixty.
class Field {
 public:
  explicit constexpr Field(const char* name) : name_(name) {}

  py::handle of(py::handle record) {
    if (Py_TYPE(record.ptr()) != type_) find_in(record);
    PyObject* const field = PyTuple_GetItem(record.ptr(), place_);
    if (!field) throw py::error_already_set();
    return field;
  }

 private:
  const char* name_;
  PyTypeObject* type_ = nullptr;  // It is never released, so no other type can take its address.
  Py_ssize_t place_ = 0;

  __attribute__((noinline)) void find_in(py::handle record) {
    place_ = record.attr("_fields").attr("index")(name_).cast<Py_ssize_t>();
    type_ = reinterpret_cast<PyTypeObject*>(py::type::of(record).release().ptr());
  }
};

#define FF_FIELD(record, name) \
  []() -> Field& {             \
    static Field field(#name); \
    return field;              \
  }()                          \
              .of(record)

// Fills a field of the struct `to` from the field of the same name in the Python record `from`.
#define FF_COPY(name) convert(FF_FIELD(from, name), to.name)

inline Csr to_csr(py::handle from) {
  Csr to;
  FF_COPY(offsets), FF_COPY(neighbors), FF_COPY(edge_ids);
  return to;
}

// The arguments are read from their tensors before the lock is given up.
template <class Function, class... Arguments>
auto call_unlocked(Function function, Arguments&&... arguments) {
  py::gil_scoped_release unlocked;
  return function(std::forward<Arguments>(arguments)...);
}

// Python's `Executor`: where a call runs, and its working memory there.
class Host final : public Allocator {
 public:
  explicit Host(py::handle from) : python_(from) {
    Executor& to = executor;
    FF_COPY(threads), FF_COPY(device);
    to.stream = reinterpret_cast<void*>(FF_FIELD(from, stream).cast<uintptr_t>());
  }

  char* allocate(size_t bytes) override {
    if (executor.device < 0 &&
        bytes <= kSmallBytes) {  // an allocation would be a tenth of a small graph's time
      thread_local const std::unique_ptr<Small> small(new Small);
      return small->bytes;
    }
    py::gil_scoped_acquire locked;
    buffer_ = FF_FIELD(python_, allocate)(bytes, FF_FIELD(python_, memory));
    return address<char>(buffer_);
  }

  Executor executor;

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kSmallBytes = 1;  // every block then has its exact size, and an overrun shows
#else
  static constexpr size_t kSmallBytes = 1 << 18;
#endif
  struct alignas(64) Small {
    char bytes[kSmallBytes];
  };
  py::handle python_;
  py::object buffer_;
};

void bind_kernels(py::module_& module);
void bind_sort_edges(py::module_& module);
void bind_memory(py::module_& module);
void bind_sampler(py::module_& module);

}  // namespace fastfagcn

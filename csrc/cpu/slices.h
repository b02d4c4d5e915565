// The CPU kernels take a batch one slice at a time, each as a call of its own.
#pragma once
#include "common.h"

namespace fastfagcn {
namespace {

// Moves to slice `index` of an array with `count` elements of type E in each.
template <class E, class Pointer>
void skip_slices(Pointer*& array, int64_t index, int64_t count) {
  if (array) array = static_cast<E*>(const_cast<void*>(array)) + index * count;
}

template <class T>
void move_to_slice(Walk& walk, int64_t index) {
  const int64_t rows = walk.adjacency.rows, columns = walk.adjacency.columns;
  skip_slices<T>(walk.gathered, index, columns * walk.width);
  skip_slices<NodeTerm<Acc<T>>>(walk.row_terms, index, rows);
  skip_slices<NodeTerm<Acc<T>>>(walk.column_terms, index, columns);
  walk.first_id = uint32_t(index * walk.adjacency.edges);
  walk.batch = 1;
}

template <class T>
Aggregate slice_of(Aggregate call, int64_t index) {
  const int64_t of_rows = int64_t{call.adjacency.rows} * call.width;
  const int64_t of_targets = call.backward ? int64_t{call.adjacency.columns} * call.width : of_rows;
  move_to_slice<T>(call, index);
  skip_slices<T>(call.out, index, of_rows), skip_slices<T>(call.x, index, of_rows);
  skip_slices<T>(call.x0, index, of_targets), skip_slices<T>(call.grad_x0, index, of_targets);
  skip_slices<T>(call.earlier_grad_x0, index, of_targets);
  skip_slices<Kept<T>>(call.slopes, index, of_targets);
  return call;
}

template <class T>
EdgeDot slice_of(EdgeDot call, int64_t index) {
  move_to_slice<T>(call, index);
  skip_slices<T>(call.left, index, int64_t{call.adjacency.rows} * call.width);
  return call;
}

}  // namespace
}  // namespace fastfagcn

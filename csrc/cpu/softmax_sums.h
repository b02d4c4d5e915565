// The softmax's two sums of plain numbers over each row: of t, which is its denominator, and of t'.
#pragma once
#include "cpu/weighed_block.h"

namespace fastfagcn {
namespace {

// One row's sums, with a head in each lane.
template <class A>
class SoftmaxSums {
  using V = Vec<A>;
  static constexpr int W = kLanes<A>;

 public:
  static size_t bytes(const Walk& walk) {
    return walk.softmax_terms ? 2 * sizeof(V) * ceil_div(walk.heads, W) : 0;
  }

  // The sums of row `index` among those in `memory`.
  SoftmaxSums(const Walk& walk, char* memory, int64_t index)
      : heads_(walk.heads),
        of_values_(reinterpret_cast<A*>(memory + index * bytes(walk))),
        of_slopes_(of_values_ + ceil_div(heads_, W) * W) {}

  FF_INLINE void sum_edges(const WeighedBlock<A>& block, int r) const {
    for (int64_t head = 0; head < heads_; head += W) {
      V values = {}, slopes = {};
      for (int64_t slot = block.starts[r] * heads_, end = block.starts[r + 1] * heads_; slot < end;
           slot += heads_)
        values += load(block.bare_values + slot + head), slopes += load(block.bare_slopes + slot + head);
      store(of_values_ + head, values), store(of_slopes_ + head, slopes);
    }
  }

  void sum_chunks(const Walk& walk, char* partials, Item hub) const {
    for (int64_t head = 0; head < heads_; head += W) {
      V values = {}, slopes = {};
      for (int chunk = hub.begin; chunk < hub.end; ++chunk) {
        const SoftmaxSums partial(walk, partials, chunk);
        values += load(partial.of_values_ + head), slopes += load(partial.of_slopes_ + head);
      }
      store(of_values_ + head, values), store(of_slopes_ + head, slopes);
    }
  }

  // In the forward pass: divides by the denominator, and keeps its inverse in the row's `terms`.
  FF_INLINE void normalize(SoftmaxTerm<A>* terms) const {
    for (int64_t head = 0; head < heads_; head += W) {
      const V factor = inverse_or_zero(load(of_values_ + head));
      store(of_values_ + head, factor), store(of_slopes_ + head, factor * load(of_slopes_ + head));
    }
    for (int64_t head = 0; head < heads_; ++head) terms[head].factor = of_values_[head];
  }

  FF_INLINE const A* factors() const { return of_values_; }
  FF_INLINE const A* of_slopes() const { return of_slopes_; }

 private:
  int64_t heads_;
  A *of_values_, *of_slopes_;
};

}  // namespace
}  // namespace fastfagcn

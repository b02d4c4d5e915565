// How a call's rows are shared among threads.
#pragma once
#include "common.h"
#include "cpu/openmp.h"

namespace fastfagcn {
namespace {

// Below this many edges and rows, waking other threads costs more than they save.
inline int threads_for(const Walk& walk) {
  const int64_t work = (int64_t{walk.adjacency.edges} + 4 * int64_t{walk.adjacency.rows}) * (walk.width + 32);
  const double total = double(work) * walk.heads * walk.batch;
  return int(larger(1.0, smaller<double>(walk.executor.threads, total / (1 << 17))));
}

// Whether work for this many threads needs no team. Making even a team of one takes as long as a tiny kernel.
inline bool runs_alone(int threads) { return threads == 1 && omp_get_num_threads() == 1; }

// Rows are handed out, and the gate's gradient is summed, in parts that depend on the number of rows alone.
inline int64_t part_rows(const Adjacency& adjacency) {
  return 128 * larger<int64_t>(1, adjacency.rows >> 17);
}

// Shares the schedule among the threads of a parallel region, `step` rows at a time. Neither method waits for
// the other threads.
class SharedItems {
  struct alignas(64) Range {
    int64_t next, end;
  };

 public:
  static size_t bytes(int threads) { return threads * sizeof(Range); }

  SharedItems(const Adjacency& adjacency, int threads, int64_t step, char* memory)
      : ranges_(reinterpret_cast<Range*>(memory)),
        threads_(threads),
        chunks_(adjacency.num_chunks),
        items_(adjacency.num_items()),
        step_(step) {
    const int64_t parts = ceil_div(items_ - chunks_, step_);
    for (int t = 0; t < threads; ++t) ranges_[t] = {parts * t / threads, parts * (t + 1) / threads};
  }

  // Calls `body(first, last)` for runs of the hubs' chunks.
  template <class Body>
  void each_run_of_chunks(Body body) const {
    if (chunks_ == 0) return;
    const int64_t step = chunks_ / (32 * threads_) + 1;
#pragma omp for schedule(dynamic) nowait
    for (int64_t first = 0; first < chunks_; first += step) body(first, smaller(first + step, chunks_));
  }

  // Calls `body(first, last, part)` for the other items. A thread starts on the rows that the passes over
  // nodes give it, which are still in its cache, and then helps the others.
  template <class Body>
  void each_part(Body body) const {
    for (int turn = 0; turn < threads_; ++turn) {
      const int owner = (omp_get_thread_num() + turn) % threads_;
      Range& range = ranges_[owner];
      // Moving its last rows to another core's cache would take longer than waiting for the owner.
      const int64_t left_to_owner = turn > 0 && owner < omp_get_num_threads() ? 2 : 0;
      while (__atomic_load_n(&range.next, __ATOMIC_RELAXED) + left_to_owner < range.end) {
        const int64_t part = __atomic_fetch_add(&range.next, 1, __ATOMIC_RELAXED);
        if (part < range.end)
          body(chunks_ + part * step_, smaller(chunks_ + (part + 1) * step_, items_), part);
      }
    }
  }

 private:
  Range* ranges_;
  int threads_;
  int64_t chunks_, items_, step_;
};

}  // namespace
}  // namespace fastfagcn

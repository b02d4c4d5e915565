// A whole call of the gather: its working memory, its threads, and the order of its passes.
#pragma once
#include "cpu/gather.h"
#include "cpu/given_scores.h"
#include "cpu/slabs.h"
#include "cpu/slices.h"

namespace fastfagcn {
namespace {

// Runs one slice of a batch, or a call that has none.
template <class T>
class SliceRunner {
  using A = Acc<T>;

 public:
  SliceRunner(const Aggregate& call, int threads) : threads_(threads) {
    const size_t chunks = call.adjacency.num_chunks;
    own_ = arena_.reserve(threads * Gather<T>::bytes(call));
    partials_ = arena_.reserve(chunks * call.heads * 2 * sizeof(Vec<T>) * vectors_in<T>(call.width));
    softmax_partials_ = arena_.reserve(chunks * SoftmaxSums<A>::bytes(call));
    gradients_ = arena_.reserve(3 * RowGradients<A>::plane_bytes(call));
    gate_sums_ = arena_.reserve(call.grad_parameters ? GateReduction<T>(call).bytes() : 0);
    ranges_ = arena_.reserve(SharedItems::bytes(threads));
  }

  size_t bytes() const { return arena_.bytes; }

  // With `has_team`, the caller is already in an OpenMP team that holds only its own thread.
  FF_NOINLINE void run(const Aggregate& call, char* memory, bool has_team = false) const {
    const Adjacency& adjacency = call.adjacency;
    const GateReduction<T> reduction(call);
    // A plain gather finishes a small part so soon that the cost of fetching the next would show, so its
    // parts are larger.
    const int64_t step =
        larger<int64_t>(part_rows(adjacency), sums_lists(call) ? adjacency.rows / (32 * threads_) : 0);
    const SharedItems items(adjacency, threads_, step, memory + ranges_);
    const RowGradients<A> row_gradients(call, memory + gradients_);
    const bool reduces = call.grad_parameters, hubs_in_turn = sums_hubs_in_turn(call, threads_, step);
    const auto work = [&]() FF_NOINLINE {
      Gather<T> gather(call, {memory + partials_, memory + softmax_partials_}, row_gradients,
                       memory + own_ + omp_get_thread_num() * Gather<T>::bytes(call));
      if (call.has_given_scores) prepare_given_scores<T>(call);
      else if (fills_terms(call)) fill_node_terms<T>(call);
      fetch_column_terms<A>(call, threads_);
      // Hubs come first, so that a part's gate gradient can be summed while its features are in the cache.
      if (adjacency.num_hubs && !hubs_in_turn) {
        items.each_run_of_chunks(
            [&](int64_t first, int64_t last) { gather.sum_items(first, last, Rows::kChunks); });
#pragma omp barrier
#pragma omp for schedule(static, 4)
        for (int hub = 0; hub < adjacency.num_hubs; ++hub) gather.merge_hub(hub);
      }
      items.each_part([&](int64_t first, int64_t last, int64_t part) {
        gather.sum_items(first, last, hubs_in_turn ? Rows::kWholeAndHubs : Rows::kWhole);
        if (reduces && !adjacency.ordered) reduction.sum_part(part, row_gradients, memory + gate_sums_);
      });
      if (reduces && adjacency.ordered) {
#pragma omp barrier
#pragma omp for schedule(static) nowait
        for (int64_t part = 0; part < reduction.parts(); ++part)
          reduction.sum_part(part, row_gradients, memory + gate_sums_);
      }
      finish_streaming();
    };
    if (has_team || runs_alone(threads_)) {
      work();
    } else {
#pragma omp parallel num_threads(threads_)
      work();
    }
    if (reduces) reduction.finish(memory + gate_sums_);
  }

 private:
  int threads_;
  Arena arena_;
  size_t own_, partials_, softmax_partials_, gradients_, gate_sums_, ranges_;
};

template <class T>
void aggregate_batch(const Aggregate& call, Allocator& allocator) {
  using A = Acc<T>;
  // Threads take whole slices, unless each slice has work for all and there are too few to share evenly.
  const int threads = threads_for(call), slice_threads = threads_for(slice_of<T>(call, 0));
  const bool shares_slices = call.batch < 4 * threads && slice_threads > smaller(call.batch, threads - 1);
  const int workers = shares_slices ? 1 : smaller(threads, call.batch);
  const SliceRunner<T> runner(call, shares_slices ? slice_threads : 1);
  const int64_t parameters = call.grad_parameters ? 2 * call.width + 2 : 0;
  char* const memory = allocator.allocate(workers * runner.bytes() + call.batch * parameters * sizeof(A));
  A* const of_slices = reinterpret_cast<A*>(memory + workers * runner.bytes());
  const auto run = [&](int index, int worker) {
    Aggregate slice = slice_of<T>(call, index);
    if (parameters) slice.grad_parameters = of_slices + index * parameters;
    runner.run(slice, memory + worker * runner.bytes(), workers > 1);
  };
  if (workers == 1) {
    for (int index = 0; index < call.batch; ++index) run(index, 0);
  } else {
    // A slice's barriers need a team of its own. Making one costs as much as a small slice, so several share
    // it.
    const int shares = smaller(call.batch, 8 * workers);
#pragma omp parallel for num_threads(workers) schedule(dynamic)
    for (int64_t share = 0; share < shares; ++share) {
      const int worker = omp_get_thread_num(), end = int((share + 1) * call.batch / shares);
#pragma omp parallel num_threads(1)
      for (int index = int(share * call.batch / shares); index < end; ++index) run(index, worker);
    }
  }
  for (int64_t parameter = 0; parameter < parameters; ++parameter) {
    double total = 0;
    for (int index = 0; index < call.batch; ++index) total += of_slices[index * parameters + parameter];
    static_cast<A*>(call.grad_parameters)[parameter] = A(total);
  }
}

template <class T>
void aggregate(const Aggregate& call, Allocator& allocator) {
  if (call.batch > 1) return aggregate_batch<T>(call, allocator);
  const int threads = threads_for(call);
  if constexpr (std::is_same_v<T, float> && kVectorBytes >= 32)
    if (gains_from_slabs(call, threads)) return sum_slabs<T>(call, threads, allocator);
  const SliceRunner<T> runner(call, threads);
  runner.run(call, allocator.allocate(runner.bytes()));
}

}  // namespace
}  // namespace fastfagcn

// Three stable radix sorts on 32-bit keys: by source, then by target (the incoming direction), then by source
// again (the outgoing one). The outgoing arrays serve as the sorts' buffers until their turn.
#include "sort_edges.h"

#include <thrust/iterator/counting_iterator.h>

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_select.cuh>

#include "cuda/sort_short_rows.cuh"

namespace fastfagcn::gpu {
namespace {

struct IsNoLoop {
  EdgeList edges;
  __device__ bool operator()(int32_t position) const {
    return end_at(edges, kSource, position) != end_at(edges, kTarget, position);
  }
};

__global__ void count_faults(const EdgeList edges, EdgeSurvey* survey) {
  const int64_t e = thread_index();
  const bool present = e < edges.count;
  const int64_t source = present ? end_at(edges, kSource, e) : 0,
                target = present ? end_at(edges, kTarget, e) : 0;
  const bool outside =
      uint64_t(source) >= uint64_t(edges.sources) || uint64_t(target) >= uint64_t(edges.targets);
  const int faults = __popc(__ballot_sync(kWarp, present && outside));
  const int loops = __popc(__ballot_sync(kWarp, present && source == target));
  if (threadIdx.x % 32) return;
  if (faults) atomicAdd(reinterpret_cast<unsigned long long*>(&survey->out_of_range), faults);
  if (loops) atomicAdd(reinterpret_cast<unsigned long long*>(&survey->loops), loops);
}

// Sets ids[e] = from[e] (or e) and keys[e] to that edge's `end`, in one or two pairs of arrays.
__global__ void look_up(const Numbered edges, End end, const int32_t* from, int32_t* keys, int32_t* ids,
                        Csr copy) {
  const int64_t e = thread_index();
  if (e >= edges.total) return;
  const int32_t id = from ? from[e] : int32_t(e), key = edges.end_of(end, id);
  keys[e] = key, ids[e] = id;
  if (copy.neighbors) copy.neighbors[e] = key, copy.edge_ids[e] = id;
}

__global__ void find_offsets(const int32_t* sorted_rows, int32_t total, int32_t rows, int32_t* offsets) {
  const int64_t row = thread_index();
  if (row > rows) return;
  int32_t low = 0, high = total;
  while (low < high) {
    const int32_t middle = low + (high - low) / 2;
    if (sorted_rows[middle] < row) low = middle + 1;
    else high = middle;
  }
  offsets[row] = low;
}

__global__ void find_traits(const SortEdges call, const Numbered edges, GraphTraits* traits) {
  const int64_t i = thread_index();
  const Csr &in = call.incoming, &out = call.outgoing;
  if (i < call.edges.sources) call.degree_scale[i] = degree_scale_of(call, i);
  if (i < call.edges.targets) raise_to(&traits->longest_incoming, in.offsets[i + 1] - in.offsets[i]);
  if (i < call.edges.sources) raise_to(&traits->longest_outgoing, out.offsets[i + 1] - out.offsets[i]);
  if (i < smaller(call.edges.targets, call.edges.sources) && in.offsets[i] != out.offsets[i])
    raise_to(&traits->asymmetric, 1);
  if (i >= edges.total) return;
  if (in.neighbors[i] != out.neighbors[i]) raise_to(&traits->asymmetric, 1);
  if (i > 0 && in.neighbors[i] == in.neighbors[i - 1] &&
      edges.end_of(kTarget, in.edge_ids[i]) == edges.end_of(kTarget, in.edge_ids[i - 1]))
    raise_to(&traits->has_duplicates, 1);
}

template <class Result>
Result fetch(const Result* from, cudaStream_t stream) {
  Result result;
  check(cudaMemcpyAsync(&result, from, sizeof result, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  return result;
}

EdgeSurvey survey(const EdgeList& edges, Executor executor, Allocator& allocator) {
  check(cudaSetDevice(executor.device));
  const auto stream = static_cast<cudaStream_t>(executor.stream);
  auto* counts = reinterpret_cast<EdgeSurvey*>(allocator.allocate(sizeof(EdgeSurvey)));
  check(cudaMemsetAsync(counts, 0, sizeof *counts, stream));
  launch(count_faults, edges.count, 1, executor, edges, counts);
  return fetch(counts, stream);
}

GraphTraits sort(const SortEdges& call, Executor executor, Allocator& allocator) {
  check(cudaSetDevice(executor.device));
  const auto stream = static_cast<cudaStream_t>(executor.stream);
  const int32_t total = call.total(), listed = int32_t(call.edges.count);
  const auto nodes = unsigned(larger(larger(call.edges.sources, call.edges.targets), 2));
  const int key_bits = 32 - __builtin_clz(nodes - 1);
  const thrust::counting_iterator<int32_t> all_positions(0);
  cub::DoubleBuffer<int32_t> keys, ids;
  int32_t *positions = nullptr, *num_selected = nullptr;
  size_t sort_bytes = 0, select_bytes = 0;
  const auto sort_pairs = [&](void* memory) {
    check(cub::DeviceRadixSort::SortPairs(memory, sort_bytes, keys, ids, total, 0, key_bits, stream));
  };
  const auto select_kept = [&](void* memory) {
    check(cub::DeviceSelect::If(memory, select_bytes, all_positions, positions, num_selected, listed,
                                IsNoLoop{call.edges}, stream));
  };
  sort_pairs(nullptr);  // without memory, these two only say how much they need
  if (call.dropped_loops) select_kept(nullptr);

  Arena arena;
  const size_t traits_at = arena.reserve(sizeof(GraphTraits)), selected_at = arena.reserve(sizeof(int32_t));
  const size_t keys_at = arena.reserve(total * sizeof(int32_t)),
               ids_at = arena.reserve(total * sizeof(int32_t));
  const size_t positions_at = arena.reserve(call.dropped_loops ? listed * sizeof(int32_t) : 0);
  const size_t cub_at = arena.reserve(larger(sort_bytes, select_bytes) + 1);
  ShortRowSorter short_rows(call, executor, arena);
  char* const memory = allocator.allocate(arena.bytes);
  const auto words_at = [&](size_t offset) { return reinterpret_cast<int32_t*>(memory + offset); };
  auto* traits = reinterpret_cast<GraphTraits*>(memory + traits_at);
  keys = {call.outgoing.neighbors, words_at(keys_at)};
  ids = {call.outgoing.edge_ids, words_at(ids_at)};
  if (call.dropped_loops) {
    positions = words_at(positions_at), num_selected = words_at(selected_at);
    select_kept(memory + cub_at);
  }

  const Numbered edges = {call.edges, positions, call.kept(), total};
  const auto inspect = [&] {
    check(cudaMemsetAsync(traits, 0, sizeof *traits, stream));
    launch(find_traits, larger<int64_t>(total, nodes), 1, executor, call, edges, traits);
    GraphTraits result = fetch(traits, stream);
    result.asymmetric |= call.edges.sources != call.edges.targets;
    return result;
  };
  if (short_rows.applies()) {
    short_rows.run(edges, memory);
    const GraphTraits result = inspect();
    if (larger(result.longest_incoming, result.longest_outgoing) <= kLongestShortRow) return result;
  }

  const auto sort_by = [&](End end, const int32_t* order, Csr copy) {
    launch(look_up, total, 1, executor, edges, end, order, keys.Current(), ids.Current(), copy);
    sort_pairs(memory + cub_at);
  };
  const auto mark_rows = [&](int32_t rows, Csr csr) {
    launch(find_offsets, rows + int64_t{1}, 1, executor, keys.Current(), total, rows, csr.offsets);
  };
  sort_by(kSource, nullptr, {});
  sort_by(kTarget, ids.Current(), {});
  mark_rows(call.edges.targets, call.incoming);
  sort_by(kSource, ids.Current(), call.incoming);
  mark_rows(call.edges.sources, call.outgoing);
  launch(look_up, total, 1, executor, edges, kTarget, ids.Current(), call.outgoing.neighbors,
         call.outgoing.edge_ids, Csr{});

  return inspect();
}

}  // namespace

const EdgeSorter kEdgeSorter = {survey, sort};

}  // namespace fastfagcn::gpu

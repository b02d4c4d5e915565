// A counting sort for small graphs with short rows, in a fifth of the launches that radix sorts take.
// Atomics place a row's edges in any order, and then each edge finds its rank by looking at the others.
#pragma once
#include <cub/device/device_scan.cuh>

#include "cuda/edge_list.cuh"

namespace fastfagcn::gpu {
namespace {

constexpr int kLongestShortRow = 512;
constexpr int kMostShortRowEdges = 1 << 21;

// Both directions as one matrix, with the incoming rows first. blockIdx.y is the direction.
struct Stacked {
  SortEdges call;
  Numbered edges;
  int32_t* starts;    // for each row and one more: its count, and after the scan its first slot
  int32_t* arrivals;  // (2, total): how many edges of the same row were counted before
  uint64_t* keys;     // (2 total): neighbour and id, row by row
  int32_t* too_long;

  __device__ int32_t row_of(int32_t id) const {
    return blockIdx.y ? call.edges.targets + edges.end_of(kSource, id) : edges.end_of(kTarget, id);
  }
  __device__ uint64_t key_of(int32_t id) const {
    return uint64_t(edges.end_of(blockIdx.y ? kTarget : kSource, id)) << 32 | id;
  }
  __device__ int32_t& arrival_of(int32_t id) const { return arrivals[blockIdx.y * edges.total + id]; }
};

__global__ void count_rows(const Stacked stacked) {
  const int64_t id = thread_index();
  if (id >= stacked.edges.total) return;
  if ((stacked.arrival_of(id) = atomicAdd(stacked.starts + stacked.row_of(id), 1)) >= kLongestShortRow)
    raise_to(stacked.too_long, 1);
}

__global__ void place_keys(const Stacked stacked) {
  const int64_t id = thread_index();
  if (id < stacked.edges.total)
    stacked.keys[stacked.starts[stacked.row_of(id)] + stacked.arrival_of(id)] = stacked.key_of(id);
}

__global__ void rank_keys(const Stacked stacked) {
  const int64_t i = thread_index();
  const EdgeList& list = stacked.call.edges;
  const Csr csr = blockIdx.y ? stacked.call.outgoing : stacked.call.incoming;
  const int32_t first_row = blockIdx.y ? list.targets : 0, first_slot = blockIdx.y * stacked.edges.total;
  if (i <= (blockIdx.y ? list.sources : list.targets))
    csr.offsets[i] = stacked.starts[first_row + i] - first_slot;
  if (i >= stacked.edges.total) return;
  const int32_t row = stacked.row_of(i), begin = stacked.starts[row], end = stacked.starts[row + 1];
  const uint64_t key = stacked.key_of(i);
  int32_t rank = 0;
  if (*stacked.too_long) rank = stacked.arrival_of(i);  // any order will do, as the caller sorts again
  else
    for (int32_t slot = begin; slot < end; ++slot) rank += stacked.keys[slot] < key;
  csr.neighbors[begin - first_slot + rank] = int32_t(key >> 32);
  csr.edge_ids[begin - first_slot + rank] = int32_t(i);
}

class ShortRowSorter {
 public:
  ShortRowSorter(const SortEdges& call, Executor executor, Arena& arena) : call_(call), executor_(executor) {
    const int64_t rows = int64_t{call.edges.sources} + call.edges.targets;
    if (call.total() > kMostShortRowEdges || rows > 4 * kMostShortRowEdges) return;
    counts_ = int(rows) + 1;
    scan(nullptr, nullptr);
    starts_at_ = arena.reserve((counts_ + 1) * sizeof(int32_t));
    arrivals_at_ = arena.reserve(2 * call.total() * sizeof(int32_t));
    keys_at_ = arena.reserve(2 * call.total() * sizeof(uint64_t));
    scan_at_ = arena.reserve(scan_bytes_ + 1);
  }

  bool applies() const { return counts_ > 0; }

  // The result is right unless a row has more than kLongestShortRow edges.
  void run(const Numbered& edges, char* memory) {
    auto* starts = reinterpret_cast<int32_t*>(memory + starts_at_);
    const Stacked stacked = {call_,
                             edges,
                             starts,
                             reinterpret_cast<int32_t*>(memory + arrivals_at_),
                             reinterpret_cast<uint64_t*>(memory + keys_at_),
                             starts + counts_};
    check(cudaMemsetAsync(starts, 0, (counts_ + 1) * sizeof(int32_t),
                          static_cast<cudaStream_t>(executor_.stream)));
    launch(count_rows, edges.total, 2, executor_, stacked);
    scan(memory + scan_at_, starts);
    launch(place_keys, edges.total, 2, executor_, stacked);
    launch(rank_keys, larger(edges.total, counts_), 2, executor_, stacked);
  }

 private:
  const SortEdges& call_;
  Executor executor_;
  int counts_ = 0;
  size_t scan_bytes_ = 0, starts_at_ = 0, arrivals_at_ = 0, keys_at_ = 0, scan_at_ = 0;

  void scan(void* memory, int32_t* counts) {
    check(cub::DeviceScan::ExclusiveSum(memory, scan_bytes_, counts, counts, counts_,
                                        static_cast<cudaStream_t>(executor_.stream)));
  }
};

}  // namespace
}  // namespace fastfagcn::gpu

// The gather with two accumulators, forward and backward.
#pragma once
#include "cpu/block.h"
#include "cpu/node_passes.h"

namespace fastfagcn {
namespace {

// Whole rows go straight to the outputs. A hub's chunks leave partial sums, which are then added in order.
enum class Rows { kWhole, kChunks, kHubs };

template <class T>
struct Gather {
  using A = Acc<T>;
  const Aggregate& call;
  A* partials;  // (chunk, 2, padded width)
  RowGradient<A>* row_gradients;
  int64_t padded_width;
  A eps, survivor;
};

// K vectors of each row, from channel `first`, for all the rows of a block.
template <class T, int K, Pass kPass>
class Tile {
  using A = Acc<T>;
  using V = Vec<T>;
  static constexpr int W = kLanes<T>;
  static constexpr int kBytes = K * W * sizeof(T);
  static constexpr int kRowsAhead = 4;
  static constexpr bool kSlopes = kPass != Pass::kValues;

 public:
  // `index` is that of the block's first chunk or hub.
  static void run(const Gather<T>& gather, const Block<A>& block, Rows kind, int64_t index, int first) {
    const Tile tile(gather, first);
    const Prefetcher prefetcher(gather.call, tile.width_ * sizeof(T), first * int64_t{sizeof(T)});
    if (first > 0 && kind != Rows::kHubs) prefetcher.start(block.columns, block.num_edges);
    const int ahead = kind == Rows::kWhole && prefetcher.bytes ? kRowsAhead : 0;
    for (int r = 0; r < smaller(ahead, block.num_rows); ++r) tile.prefetch_operands(block.rows[r]);
    for (int r = 0, begin = 0; r < block.num_rows; begin = block.ends[r++]) {
      if (ahead && r + ahead < block.num_rows) tile.prefetch_operands(block.rows[r + ahead]);
      V values[K] = {}, slopes[K] = {};
      if (kind == Rows::kHubs) tile.merge(gather.call.adjacency.hubs[index + r], values, slopes);
      else if (prefetcher.bytes)
        tile.template sum<true>(block, begin, block.ends[r], prefetcher, values, slopes);
      else tile.template sum<false>(block, begin, block.ends[r], prefetcher, values, slopes);
      if (kind == Rows::kChunks) tile.keep_partial(index + r, values, slopes);
      else tile.finish(block.rows[r], values, slopes);
    }
  }

 private:
  // Copies, so that the compiler need not fear that a store to the outputs changes them.
  const Gather<T> gather_;
  const Aggregate call_;
  const int64_t width_;
  const int first_;
  const Tail<T> tail_;

  Tile(const Gather<T>& gather, int first)
      : gather_(gather),
        call_(gather.call),
        width_(call_.width),
        first_(first),
        tail_(smaller(W, call_.width - first - (K - 1) * W)) {}

  template <class E = T>
  FF_INLINE V get(const void* matrix, int64_t row, int k, const E* end = nullptr) const {
    const E* from = static_cast<const E*>(matrix) + first_ + row * width_ + k * W;
    return k < K - 1 ? load(from) : tail_.load(from, end);
  }

  FF_INLINE void put(void* matrix, int64_t row, int k, V value) const {
    T* to = static_cast<T*>(matrix) + first_ + row * width_ + k * W;
    if (k < K - 1) store(to, value);
    else tail_.store(to, value);
  }

  // What `finish` reads and writes. Among the gathered rows, a processor loses track of these streams.
  FF_INLINE void prefetch_operands(int32_t row) const {
    const int64_t offset = (first_ + row * width_) * int64_t{sizeof(T)};
    const auto fetch = [&](const void* matrix) {
      if (matrix) prefetch<kBytes>(matrix, offset, 0);
    };
    fetch(call_.out), fetch(call_.x0);
    if (kSlopes) fetch(call_.slopes);
    if (kPass == Pass::kBackward) fetch(call_.x), fetch(call_.gathered), fetch(call_.grad_x0);
  }

  template <bool kPrefetch>
  FF_INLINE void sum(const Block<A>& block, int begin, int end, const Prefetcher& prefetcher, V* values,
                     V* slopes) const {
    const T* array_end = static_cast<const T*>(call_.gathered) + call_.adjacency.columns * width_;
    for (int64_t e = begin; e < end; ++e) {
      if (kPrefetch) prefetcher.fetch<kBytes>(block.columns[e + prefetcher.distance]);
      FF_UNROLLED(k, K) {
        const V features = get(call_.gathered, block.columns[e], k, array_end);
        values[k] += block.values[e] * features;
        if (kSlopes) slopes[k] += block.slopes[e] * features;
      }
    }
  }

  FF_INLINE A* partial(int64_t chunk) const {
    return gather_.partials + chunk * 2 * gather_.padded_width + first_;
  }

  FF_INLINE void keep_partial(int64_t chunk, const V* values, const V* slopes) const {
    FF_UNROLLED(k, K) {
      store(partial(chunk) + k * W, values[k]);
      if (kSlopes) store(partial(chunk) + gather_.padded_width + k * W, slopes[k]);
    }
  }

  FF_INLINE void merge(Item hub, V* values, V* slopes) const {
    for (int chunk = hub.begin; chunk < hub.end; ++chunk)
      FF_UNROLLED(k, K) {
        values[k] += load(partial(chunk) + k * W);
        if (kSlopes) slopes[k] += load(partial(chunk) + gather_.padded_width + k * W);
      }
  }

  FF_INLINE void finish(int32_t row, V* values, const V* slopes) const {
    const auto* terms = static_cast<const NodeTerm<A>*>(call_.row_terms);
    const A scale = gather_.survivor * (terms ? terms[row].scale : A{1});
    FF_UNROLLED(k, K) values[k] *= scale;
    if constexpr (kPass == Pass::kBackward) {
      add_gate_gradient(row, scale, values, slopes);
    } else {
      if (call_.x0)
        FF_UNROLLED(k, K) values[k] += gather_.eps * get(call_.x0, row, k);
      if (kSlopes)
        FF_UNROLLED(k, K) put(call_.slopes, row, k, scale * slopes[k]);
    }
    FF_UNROLLED(k, K) put(call_.out, row, k, values[k]);
  }

  // da = G.S and db = x.Q, and with them dx = P + da g0 + db g1 if this tile is the whole row.
  FF_INLINE void add_gate_gradient(int32_t row, A scale, V* values, const V* slopes) const {
    V as_source = {}, as_target = {}, for_eps = {};
    FF_UNROLLED(k, K) as_source += get(call_.x, row, k) * slopes[k];
    if (row < call_.adjacency.columns)
      FF_UNROLLED(k, K) {
        const V grad = get(call_.gathered, row, k);
        as_target += grad * get(call_.slopes, row, k);
        if (call_.x0) for_eps += grad * get(call_.x0, row, k);
        if (call_.grad_x0) put(call_.grad_x0, row, k, gather_.eps * grad);
      }
    RowGradient<A> sums = {sum_lanes(as_target), scale * sum_lanes(as_source),
                           call_.x0 ? sum_lanes(for_eps) : 0};
    RowGradient<A>& total = gather_.row_gradients[row];
    if (first_ > 0) sums = {total.target + sums.target, total.source + sums.source, total.eps + sums.eps};
    total = sums;
    if (width_ <= K * W)
      FF_UNROLLED(k, K)
        values[k] += sums.target * get<A>(call_.gate, 0, k) + sums.source * get<A>(call_.gate, 1, k);
  }
};

template <class T, Pass kPass, int K = kTileVectors>
void run_tile(const Gather<T>& gather, const Block<Acc<T>>& block, Rows kind, int64_t index, int first) {
  if constexpr (K > 1)
    if (gather.call.width - first <= (K - 1) * kLanes<T>)
      return run_tile<T, kPass, K - 1>(gather, block, kind, index, first);
  Tile<T, K, kPass>::run(gather, block, kind, index, first);
}

template <class T>
void run_block(const Gather<T>& gather, const Block<Acc<T>>& block, Rows kind, int64_t index) {
  const Aggregate& call = gather.call;
  constexpr int kTileWidth = kTileVectors * kLanes<T>;
  for (int first = 0; first < call.width; first += kTileWidth) {
    if (call.backward) run_tile<T, Pass::kBackward>(gather, block, kind, index, first);
    else if (call.slopes) run_tile<T, Pass::kValuesAndSlopes>(gather, block, kind, index, first);
    else run_tile<T, Pass::kValues>(gather, block, kind, index, first);
  }
  if (call.backward && call.width > kTileWidth && kind != Rows::kChunks)
    add_gate_terms<T>(call, gather.row_gradients, block.rows, block.num_rows);
}

template <class T>
void aggregate(const Aggregate& call, Allocator& allocator) {
  using A = Acc<T>;
  const Adjacency& adjacency = call.adjacency;
  const int threads = threads_for(call);
  const int64_t padded_width = ceil_div(call.width, kLanes<T>) * kLanes<T>;
  const GateReduction<T> reduction(call);
  Arena arena;
  const size_t blocks = arena.reserve(threads * Block<A>::bytes(adjacency));
  const size_t partials = arena.reserve(adjacency.num_chunks * 2 * padded_width * sizeof(A));
  const size_t row_gradients = arena.reserve(call.backward ? adjacency.rows * sizeof(RowGradient<A>) : 0);
  const size_t gate_sums = arena.reserve(call.backward ? reduction.bytes() : 0);
  const size_t ranges = arena.reserve(SharedItems::bytes(threads));
  char* const memory = allocator.allocate(arena.bytes);
  const SharedItems items(adjacency, threads, memory + ranges);
  const Gather<T> gather = {call,
                            reinterpret_cast<A*>(memory + partials),
                            reinterpret_cast<RowGradient<A>*>(memory + row_gradients),
                            padded_width,
                            call.eps_tensor ? *static_cast<const A*>(call.eps_tensor) : A(call.eps),
                            A(survivor_scale(call.dropout))};
#pragma omp parallel num_threads(threads)
  {
    Block<A> block(adjacency, memory + blocks);
    if (!call.backward && call.row_terms) fill_node_terms<T>(call);
    items.each([&](int64_t first, int64_t last, bool are_chunks) {
      const Prefetcher prefetcher(call, call.width * int64_t{sizeof(T)}, 0);
      while (first < last) {
        const int64_t next = block.collect(call, first, last, call.weights != nullptr);
        prefetcher.start(block.columns, block.num_edges);
        block.weigh(call, call.gate != nullptr);
        run_block(gather, block, are_chunks ? Rows::kChunks : Rows::kWhole, first);
        first = next;
      }
    });
    if (adjacency.num_hubs) {
#pragma omp for schedule(static, 4)
      for (int hub = 0; hub < adjacency.num_hubs; ++hub) {
        block.num_rows = 1;
        block.rows[0] = adjacency.hubs[hub].row;
        block.ends[0] = 0;
        run_block(gather, block, Rows::kHubs, hub);
      }
    }
    if (call.backward) reduction.sum_parts(gather.row_gradients, memory + gate_sums);
  }
  if (call.backward) reduction.finish(memory + gate_sums);
}

}  // namespace
}  // namespace fastfagcn

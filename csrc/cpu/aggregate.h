// The gather with two accumulators, forward and backward.
#pragma once
#include "cpu/block.h"
#include "cpu/node_passes.h"

namespace fastfagcn {
namespace {

// Whole rows go straight to the outputs. A hub's chunks leave partial sums, which are then added in order.
enum class Rows { kWhole, kChunks, kHubs };

// One thread's share of a call. It goes through a block in groups of rows whose weights and sums stay in the
// first-level cache.
template <class T>
class Gather {
  using A = Acc<T>;
  using V = Vec<T>;
  static constexpr int kGroupRows = 64, kGroupBytes = 8192;
  static constexpr int kPairedFrom = 16;  // edges

 public:
  static size_t bytes(const Aggregate& call) {
    return Block<A>::bytes(call.adjacency) +
           larger<size_t>(kGroupBytes, vectors_in<T>(call.width) * sizeof(V));
  }

  // `partials` is (chunk, 2, vectors of a row), and `memory` holds `bytes`.
  Gather(const Aggregate& call, V* partials, RowGradients<A> row_gradients, char* memory)
      : call_(call),
        block_(call, call.gate, call.weights, memory),
        partials_(partials),
        held_(reinterpret_cast<V*>(memory + Block<A>::bytes(call.adjacency))),
        row_gradients_(row_gradients),
        vectors_(vectors_in<T>(call.width)),
        group_rows_(larger(1, smaller(kGroupRows, kGroupBytes / kVectorBytes / vectors_))),
        ahead_(edges_ahead(call, call.width * int64_t{sizeof(T)})),
        eps_(call.eps_tensor ? *static_cast<const A*>(call.eps_tensor) : A(call.eps)),
        survivor_(A(survivor_scale(call.dropout))),
        streamed_(call.streamed && fit_of<T>(call.width) == RowFit::kLines &&
                  (uintptr_t(call.out) | uintptr_t(call.slopes) | uintptr_t(call.grad_x0)) % 64 == 0) {
    if (call.backward) __builtin_memset(dots_, 0, sizeof dots_);  // a short group still sums whole vectors
  }

  void sum_items(int64_t first, int64_t last, Rows kind) {
    while (first < last) {
      const int64_t next = block_.take(first, last);
      block_.fetch_first_rows(ahead_, call_.width * int64_t{sizeof(T)});
      for (int begin = 0, end; begin < block_.num_rows; begin = end) {
        end = smaller(begin + group_rows_, block_.num_rows);
        block_.weigh(block_.starts[end]);
        run_group({begin, end, kind, first});
      }
      first = next;
    }
  }

  void merge_hub(int hub) {
    for (int r = 0; r <= kRowsAhead; ++r) block_.rows[r] = call_.adjacency.hubs[hub].row;
    run_group({0, 1, Rows::kHubs, hub});
  }

 private:
  struct Group {
    int begin, end;
    Rows kind;
    int64_t index;  // of the block's first chunk or hub
  };

  const Aggregate& call_;
  Block<A> block_;
  V *const partials_, *const held_;  // `held_` is P for the rows of a group, until their da and db are known
  const RowGradients<A> row_gradients_;
  const int vectors_, group_rows_, ahead_;
  const A eps_, survivor_;
  const bool streamed_;
  V dots_[3][kGroupRows];  // lanes that add up to each row's da, db and share of eps's gradient

  void run_group(const Group& group) {
    each_tile<T>(call_.width, [&](auto tile) {
      if (call_.backward) sum_rows<Pass::kBackward>(tile, group);
      else if (call_.slopes) sum_rows<Pass::kValuesAndSlopes>(tile, group);
      else sum_rows<Pass::kValues>(tile, group);
    });
    if (!call_.backward || group.kind == Rows::kChunks) return;
    const int count = group.end - group.begin;
    A sums[3][kGroupRows];
    const int32_t* rows = block_.rows + group.begin;
    const bool consecutive = !call_.adjacency.ordered && rows[count - 1] - rows[0] == count - 1;
    for (int which = 0; which < (call_.x0 ? 3 : 2); ++which) {
      for (int r = 0; r < count; r += kLanes<T>) store(sums[which] + r, sum_each<A>(dots_[which] + r));
      A* kept = row_gradients_.of[which];
      if (consecutive) __builtin_memcpy(kept + rows[0], sums[which], count * sizeof(A));
      else
        for (int r = 0; r < count; ++r) kept[rows[r]] = sums[which][r];
    }
    each_tile<T>(call_.width, [&](auto tile) { add_gate_terms(tile, group, sums[0], sums[1]); });
  }

  template <Pass kPass, class AnyTile>
  FF_NOINLINE void sum_rows(const AnyTile tile, const Group group) {
    constexpr int K = AnyTile::K;
    constexpr bool kSlopes = kPass != Pass::kValues, kBackward = kPass == Pass::kBackward;
    // Copies, so that the compiler need not fear that a store to the outputs changes them.
    const T *gathered = tile.within(call_.gathered), *x = tile.within(call_.x), *x0 = tile.within(call_.x0);
    T *out = tile.within(call_.out), *grad_x0 = tile.within(call_.grad_x0);
    Kept<T>* saved = tile.template within<Kept<T>>(call_.slopes);
    const int32_t num_columns = call_.adjacency.columns;
    const T* gathered_end = static_cast<const T*>(call_.gathered) + tile.offset(num_columns);
    const auto* terms = static_cast<const NodeTerm<A>*>(call_.row_terms);
    const int32_t *columns = block_.columns, *soon = columns + ahead_;
    const A *edge_values = block_.values, *edge_slopes = block_.slopes;
    const A eps = eps_, survivor = survivor_;
    const bool streamed = streamed_, fetches_rows = ahead_ > 0, fetches_operands = call_.streamed;

    const auto add_edge = [&](int64_t e, V* values, V* slopes) FF_INLINED {
      if (fetches_rows) tile.fetch(gathered, tile.offset(soon[e]));
      const T* row = gathered + tile.offset(columns[e]);
      FF_UNROLLED(k, K) {
        V features = tile.get(row, k, gathered_end);
        if (kSlopes) keep_in_register(features);
        values[k] += edge_values[e] * features;
        if (kSlopes) slopes[k] += edge_slopes[e] * features;
      }
    };

    for (int r = group.begin; r < group.end; ++r) {
      if (fetches_operands) {  // among the gathered rows, a processor loses track of these streams
        const int64_t later = tile.offset(block_.rows[r + kRowsAhead]);
        const auto read_once = [&](const auto* matrix)
                                   FF_INLINED { tile.template fetch<Keep::kBriefly>(matrix, later); };
        if (x0) read_once(x0);
        if (kBackward) read_once(saved), tile.fetch(x, later), tile.fetch(gathered, later);
        if (!streamed) {
          tile.fetch(out, later);
          if (kPass == Pass::kValuesAndSlopes) tile.fetch(saved, later);
          if (kBackward && grad_x0) tile.fetch(grad_x0, later);
        }
      }
      V values[K] = {}, slopes[K] = {};
      if (__builtin_expect(group.kind == Rows::kHubs, false)) {
        const Item hub = call_.adjacency.hubs[group.index];
        for (int chunk = hub.begin; chunk < hub.end; ++chunk)
          FF_UNROLLED(k, K) {
            values[k] += partial(chunk, 0)[tile.slot() + k];
            if (kSlopes) slopes[k] += partial(chunk, 1)[tile.slot() + k];
          }
      } else {
        int64_t e = block_.starts[r];
        const int64_t end = block_.starts[r + 1];
        // So few accumulators would wait for their own last addition. All passes must add in one order.
        if (K <= 2 && end - e >= kPairedFrom) {
          V odd_values[K] = {}, odd_slopes[K] = {};
          for (; e + 1 < end; e += 2) add_edge(e, values, slopes), add_edge(e + 1, odd_values, odd_slopes);
          FF_UNROLLED(k, K) values[k] += odd_values[k], slopes[k] += odd_slopes[k];
        }
        for (; e < end; ++e) add_edge(e, values, slopes);
      }
      if (__builtin_expect(group.kind == Rows::kChunks, false)) {
        FF_UNROLLED(k, K) {
          partial(group.index + r, 0)[tile.slot() + k] = values[k];
          if (kSlopes) partial(group.index + r, 1)[tile.slot() + k] = slopes[k];
        }
        continue;
      }

      const int32_t row = block_.rows[r];
      const int64_t at = tile.offset(row);
      const A scale = terms ? survivor * terms[row].scale : survivor;
      FF_UNROLLED(k, K) values[k] *= scale;
      if constexpr (kBackward) {
        const int held = r - group.begin;
        FF_UNROLLED(k, K) held_[held * vectors_ + tile.slot() + k] = values[k];
        const auto own = [&](const auto* matrix) {
          return [&, matrix](int k) { return tile.get(matrix + at, k); };
        };
        const auto add = [&](int which, V lanes) {
          dots_[which][held] = tile.slot() ? dots_[which][held] + lanes : lanes;
        };
        add(1, scale * tile.dot(own(x), lanes_of(slopes)));
        if (__builtin_expect(row >= num_columns, false)) {
          dots_[0][held] = dots_[2][held] = V{};
          continue;
        }
        V grad[K];
        FF_UNROLLED(k, K) grad[k] = tile.get(gathered + at, k);
        add(0, tile.dot(lanes_of(grad), own(saved)));
        if (x0) add(2, tile.dot(lanes_of(grad), own(x0)));
        FF_UNROLLED(k, K) grad[k] *= eps;
        if (grad_x0) tile.put(grad_x0 + at, grad, streamed);
      } else {
        if (x0)
          FF_UNROLLED(k, K) values[k] += eps * tile.get(x0 + at, k);
        tile.put(out + at, values, streamed);
        FF_UNROLLED(k, K) slopes[k] *= scale;
        if (kSlopes) tile.put(saved + at, slopes, streamed);
      }
    }
  }

  // dx = P + da g0 + db g1.
  template <class AnyTile>
  FF_NOINLINE void add_gate_terms(const AnyTile tile, const Group group, const A* as_target,
                                  const A* as_source) {
    constexpr int K = AnyTile::K;
    const A* gate = tile.template within<A>(call_.gate);
    T* out = tile.within(call_.out);
    const bool streamed = streamed_;
    V gates[2][K], values[K];
    FF_UNROLLED(k, K) gates[0][k] = tile.get(gate, k), gates[1][k] = tile.get(gate + tile.offset(1), k);
    const V* held = held_ + tile.slot();
    for (int r = 0, vectors = vectors_; r < group.end - group.begin; ++r, held += vectors) {
      FF_UNROLLED(k, K) values[k] = held[k] + as_target[r] * gates[0][k] + as_source[r] * gates[1][k];
      tile.put(out + tile.offset(block_.rows[group.begin + r]), values, streamed);
    }
  }

  FF_INLINE V* partial(int64_t chunk, int which) const { return partials_ + (2 * chunk + which) * vectors_; }
};

template <class T>
void aggregate(const Aggregate& call, Allocator& allocator) {
  using A = Acc<T>;
  const Adjacency& adjacency = call.adjacency;
  const int threads = threads_for(call);
  const GateReduction<T> reduction(call);
  Arena arena;
  const size_t own = arena.reserve(threads * Gather<T>::bytes(call));
  const size_t partials =
      arena.reserve(adjacency.num_chunks * 2 * sizeof(Vec<T>) * vectors_in<T>(call.width));
  const size_t gradients = arena.reserve(3 * RowGradients<A>::plane_bytes(call));
  const size_t gate_sums = arena.reserve(call.backward ? reduction.bytes() : 0);
  const size_t ranges = arena.reserve(SharedItems::bytes(threads));
  char* const memory = allocator.allocate(arena.bytes);
  const SharedItems items(adjacency, threads, memory + ranges);
  const RowGradients<A> row_gradients(call, memory + gradients);
#pragma omp parallel num_threads(threads)
  {
    Gather<T> gather(call, reinterpret_cast<Vec<T>*>(memory + partials), row_gradients,
                     memory + own + omp_get_thread_num() * Gather<T>::bytes(call));
    if (fills_terms(call)) fill_node_terms<T>(call);
    fetch_column_terms<A>(call, threads);
    // Hubs come first, so that a part's gate gradient can be summed while its features are in the cache.
    if (adjacency.num_hubs) {
      items.each_run_of_chunks(
          [&](int64_t first, int64_t last) { gather.sum_items(first, last, Rows::kChunks); });
#pragma omp barrier
#pragma omp for schedule(static, 4)
      for (int hub = 0; hub < adjacency.num_hubs; ++hub) gather.merge_hub(hub);
    }
    items.each_part([&](int64_t first, int64_t last, int64_t part) {
      gather.sum_items(first, last, Rows::kWhole);
      if (call.backward && !adjacency.ordered) reduction.sum_part(part, row_gradients, memory + gate_sums);
    });
    if (call.backward && adjacency.ordered) {
#pragma omp barrier
#pragma omp for schedule(static) nowait
      for (int64_t part = 0; part < reduction.parts(); ++part)
        reduction.sum_part(part, row_gradients, memory + gate_sums);
    }
    finish_streaming();
  }
  if (call.backward) reduction.finish(memory + gate_sums);
}

}  // namespace
}  // namespace fastfagcn

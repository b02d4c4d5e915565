// The gather with two accumulators, forward and backward. Heads are summed a tile at a time.
#pragma once
#include "cpu/edge_dot.h"
#include "cpu/node_passes.h"
#include "cpu/plain_sums.h"
#include "cpu/softmax_sums.h"

namespace fastfagcn {
namespace {

// Whole rows go straight to the outputs. A hub's chunks leave partial sums, which are then added in order.
// A plain gather may instead take its hubs along with the whole rows.
enum class Rows { kWhole, kChunks, kHubs, kWholeAndHubs };

// What the hubs' chunks leave behind.
struct Partials {
  char* sums;          // (chunk, 2, head, vectors of a head)
  char* softmax_sums;  // for each chunk
};

// One thread's share of a call. It goes through a block in groups of rows whose weights and sums stay in the
// first-level cache.
template <class T>
class Gather {
  using A = Acc<T>;
  using V = Vec<T>;
  static constexpr int kGroupRows = 64, kGroupBytes = 8192;
  static constexpr int kRunEdges = 16, kRunsFrom = 1024;  // see `carry_runs`; the second is a row's bytes
  static constexpr int kPairedFrom = 16;                  // edges

 public:
  static size_t bytes(const Aggregate& call) {
    return WeighedBlock<A>::bytes(call) + held_bytes(call) + carried_bytes(call) +
           kGroupRows * SoftmaxSums<A>::bytes(call);
  }

  // `memory` holds `bytes`.
  Gather(const Aggregate& call, Partials partials, RowGradients<A> row_gradients, char* memory)
      : call_(call),
        block_(call, false, memory),
        partials_(partials),
        held_(reinterpret_cast<V*>(memory + WeighedBlock<A>::bytes(call))),
        carried_(held_ + held_bytes(call) / sizeof(V)),
        softmax_sums_(reinterpret_cast<char*>(carried_) + carried_bytes(call)),
        row_gradients_(row_gradients),
        vectors_(vectors_in<T>(call.width)),
        tile_heads_(heads_in_a_tile<T>(call)),
        group_rows_(larger(1, smaller(kGroupRows, kGroupBytes / kVectorBytes / vectors_))),
        ahead_(edges_ahead(call, row_bytes<T>(call))),
        eps_(call.eps_tensor ? *static_cast<const A*>(call.eps_tensor) : A(call.eps)),
        survivor_(A(survivor_scale(call.dropout))),
        streamed_(call.streamed && fit_of<T>(tile_heads_ * call.width) == RowFit::kLines &&
                  (call.heads == 1 || tile_heads_ * call.width * sizeof(T) % 64 == 0) &&
                  (uintptr_t(call.out) | uintptr_t(call.slopes) | uintptr_t(call.grad_x0)) % 64 == 0) {
    // A short group still sums whole vectors.
    if (call.backward) __builtin_memset(dots_, 0, larger(3, tile_heads_) * sizeof *dots_);
  }

  void sum_items(int64_t first, int64_t last, Rows kind) {
    if (call_.gate_kind == GateKind::kNone) return sum_plain_items(first, last, kind);
    while (first < last) {
      const int64_t next = block_.take(first, last);
      block_.fetch_first_rows(ahead_, row_bytes<T>(call_));
      for (int begin = 0, end; begin < block_.num_rows; begin = end) {
        end = smaller(begin + group_rows_, block_.num_rows);
        block_.weigh(block_.starts[end]);
        run_group({begin, end, kind, first, 0});
        // Now, while the group's gates and gathered rows are in the cache.
        if (call_.grad_edge_scores) dot_rows<T>(edge_gradient_of(call_), block_, begin, end, 0, false);
      }
      first = next;
    }
  }

  void merge_hub(int hub) {
    for (int r = 0; r <= kRowsAhead; ++r) block_.rows[r] = call_.adjacency.hubs[hub].row;
    block_.starts[1] = 0;
    run_group({0, 1, Rows::kHubs, hub, 0});
  }

 private:
  struct Group {
    int begin, end;
    Rows kind;
    int64_t index;  // of the block's first chunk or hub
    int head;
  };

  const Aggregate& call_;
  WeighedBlock<A> block_;
  const Partials partials_;
  V* const held_;             // P for the rows of a group, until their da and db are known
  V* const carried_;          // both sums of a row's earlier edges or chunks, vector by vector
  char* const softmax_sums_;  // for the rows of a group
  const RowGradients<A> row_gradients_;
  const int vectors_, tile_heads_, group_rows_, ahead_;
  const A eps_, survivor_;
  const bool streamed_;
  // Lanes that add up to each row's da, db and share of eps's gradient, or with given scores to each head's
  // db.
  V dots_[kMostHeadsInATile][kGroupRows];

  static size_t held_bytes(const Aggregate& call) {
    return larger<size_t>(kGroupBytes, vectors_in<T>(call.width) * sizeof(V));
  }

  static size_t carried_bytes(const Aggregate& call) {
    return 2 * sizeof(V) * larger(vectors_in<T>(call.width), kTileVectors);
  }

  void sum_plain_items(int64_t first, int64_t last, Rows kind) {
    const int ahead =
        ahead_ ? ahead_ : 16;  // This loop is quick enough to feel a wait for the second-level cache.
    const int64_t chunks = call_.adjacency.num_chunks;
    if (kind != Rows::kChunks && sums_lists(call_))
      return sum_plain_rows<T>(
          call_, listed_rows<A>(call_, first - chunks, last - chunks, ahead, kind == Rows::kWholeAndHubs),
          streamed_);
    while (first < last) {
      const int64_t next = block_.take(first, last);
      block_.fetch_first_rows(ahead_, row_bytes<T>(call_));
      block_.weigh(block_.num_edges);
      sum_plain_block(ahead, kind == Rows::kChunks ? partial(first, 0, 0) : nullptr);
      first = next;
    }
  }

  void sum_plain_block(int ahead, V* partials) {
    if constexpr (std::is_same_v<T, A>)
      if (has_narrow_rows(call_))
        return (call_.width == 1 ? sum_narrow_block<T, 1> : sum_narrow_block<T, 2>)(call_, block_, partials);
    PlainRows<A> rows = {
        PlainKind::kBlock, 0, block_.num_rows, block_.starts, block_.columns, block_.columns + ahead,
        block_.values};
    rows.rows = block_.rows, rows.partials = partials;
    sum_plain_rows<T>(call_, rows, streamed_);
  }

  void run_group(Group group) {
    if (call_.softmax_terms) sum_softmax(group);
    for (; group.head < call_.heads; group.head += tile_heads_) {
      if (group.kind == Rows::kHubs) carry_chunks(group, call_.backward || call_.slopes ? 2 : 1);
      if (call_.backward) sum_heads<Pass::kBackward>(group);
      else if (call_.slopes) sum_heads<Pass::kValuesAndSlopes>(group);
      else sum_heads<Pass::kValues>(group);
      if (!call_.backward || group.kind == Rows::kChunks) continue;
      if (call_.gate) finish_gradient_of_x(group);
      else
        for (int head = 0; head < tile_heads_; ++head)
          finish_gradient_of_scores(group, group.head + head, dots_[head]);
    }
  }

  FF_INLINE SoftmaxSums<A> softmax_sums(const Group& group, int r) const {
    return {call_, softmax_sums_, r - group.begin};
  }

  void sum_softmax(const Group& group) {
    for (int r = group.begin; r < group.end; ++r) {
      if (group.kind == Rows::kChunks) {
        SoftmaxSums<A>(call_, partials_.softmax_sums, group.index + r).sum_edges(block_, r);
        continue;
      }
      const SoftmaxSums<A> sums = softmax_sums(group, r);
      if (group.kind == Rows::kWhole) sums.sum_edges(block_, r);
      else sums.sum_chunks(call_, partials_.softmax_sums, call_.adjacency.hubs[group.index]);
      if (!call_.backward)
        sums.normalize(static_cast<SoftmaxTerm<A>*>(call_.softmax_terms) +
                       int64_t{block_.rows[r]} * call_.heads);
    }
  }

  // db = v.Q, less the sum of t' D under the softmax.
  void finish_gradient_of_scores(const Group& group, int head, const V* dots) {
    const int count = group.end - group.begin;
    A sums[kGroupRows];
    for (int r = 0; r < count; r += kLanes<T>) store(sums + r, sum_each<A>(dots + r));
    if (call_.softmax_terms)
      for (int r = 0; r < count; ++r) sums[r] -= softmax_sums(group, group.begin + r).of_slopes()[head];
    A* const out = static_cast<A*>(call_.grad_row_scores) + head;
    for (int64_t r = 0, heads = call_.heads; r < count; ++r)
      out[block_.rows[group.begin + r] * heads] = sums[r];
  }

  void finish_gradient_of_x(const Group& group) {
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
    each_repeated_tile<T>({call_.width}, [&](auto tile) { add_gate_terms(tile, group, sums[0], sums[1]); });
  }

  template <Pass kPass>
  void sum_heads(const Group& group) {
    each_tile_of_heads<T, kPass == Pass::kValues ? 1 : 2>(call_, group.head,
                                                          [&](auto tile) { sum_rows<kPass>(tile, group); });
  }

  // A function that adds a run of the block's edges to the sums of the tile that lies `shift` channels on.
  template <bool kSlopes, class AnyTile>
  FF_INLINE auto edge_adder(const AnyTile tile, int head) const {
    constexpr int K = AnyTile::K;
    const T* gathered = tile.within(call_.gathered);
    const T* gathered_end = static_cast<const T*>(call_.gathered) + tile.offset(call_.adjacency.columns);
    const int32_t *columns = block_.columns, *soon = columns + ahead_;
    const int64_t step = call_.heads;
    const A *edge_values = block_.values + head, *edge_slopes = block_.slopes + head;
    const bool fetches_rows = ahead_ > 0;
    return [=](int64_t e, int64_t end, int64_t shift, V* row_values, V* row_slopes) FF_INLINED {
      const T* shifted = gathered + shift;
      const auto add = [&](int64_t edge, V* values, V* slopes) FF_INLINED {
        if (fetches_rows) tile.fetch(shifted, tile.offset(soon[edge]));
        const T* row = shifted + tile.offset(columns[edge]);
        FF_UNROLLED(k, K) {
          V features = tile.get(row, k, gathered_end);
          if (kSlopes) keep_in_register(features);
          values[k] += tile.of_heads(edge_values + edge * step, k) * features;
          if (kSlopes) slopes[k] += tile.of_heads(edge_slopes + edge * step, k) * features;
        }
      };
      // So few accumulators would wait for their own last addition. All passes must add in one order.
      if (K <= 2 && end - e >= kPairedFrom) {
        V odd_values[K] = {}, odd_slopes[K] = {};
        for (; e + 1 < end; e += 2) add(e, row_values, row_slopes), add(e + 1, odd_values, odd_slopes);
        FF_UNROLLED(k, K) row_values[k] += odd_values[k], row_slopes[k] += odd_slopes[k];
      }
      for (; e < end; ++e) add(e, row_values, row_slopes);
    };
  }

  template <bool kSlopes, int K>
  FF_INLINE void resume_sums(int slot, V (&values)[K], V (&slopes)[K]) const {
    FF_UNROLLED(k, K) {
      values[k] = carried_[2 * (slot + k)];
      if (kSlopes) slopes[k] = carried_[2 * (slot + k) + 1];
    }
  }

  // Memory is quickest where a wide row is read in one go, so all tiles take a few edges before any takes
  // more. This leaves the sums in `carried_`, and returns the first edge of the last such run.
  template <bool kSlopes, class AnyTile>
  FF_NOINLINE int64_t carry_runs(const AnyTile tile, int head, int64_t first, int64_t end) {
    constexpr int K = AnyTile::K;
    const auto add_edges = edge_adder<kSlopes>(tile, head);
    V* const carried = carried_;
    for (bool resumes = false; end - first > kRunEdges; first += kRunEdges, resumes = true)
      for (int repeat = 0; repeat < tile.repeats(); ++repeat) {
        const int slot = tile.slot() + repeat * K;
        V values[K] = {}, slopes[K] = {};
        if (resumes) resume_sums<kSlopes>(slot, values, slopes);
        add_edges(first, first + kRunEdges, repeat * AnyTile::kChannels, values, slopes);
        FF_UNROLLED(k, K) {
          carried[2 * (slot + k)] = values[k];
          if (kSlopes) carried[2 * (slot + k) + 1] = slopes[k];
        }
      }
    return first;
  }

  // Adds up a hub's partial sums, in order, into `carried_`.
  FF_NOINLINE void carry_chunks(const Group& group, int sums) {
    const Item hub = call_.adjacency.hubs[group.index];
    __builtin_memset(carried_, 0, carried_bytes(call_));
    for (int chunk = hub.begin; chunk < hub.end; ++chunk)
      for (int which = 0; which < sums; ++which) {
        const V* from = partial(chunk, group.head, which);
        for (int slot = 0; slot < vectors_in<T>(tile_heads_ * call_.width); ++slot)
          carried_[2 * slot + which] += from[slot];
      }
  }

  template <Pass kPass, class AnyTile>
  FF_NOINLINE void sum_rows(const AnyTile tile, const Group group) {
    constexpr int K = AnyTile::K, kHeads = AnyTile::kHeads;
    constexpr bool kSlopes = kPass != Pass::kValues, kBackward = kPass == Pass::kBackward;
    // Copies, so that the compiler need not fear that a store to the outputs changes them.
    const T *gathered = tile.within(call_.gathered), *x = tile.within(call_.x), *x0 = tile.within(call_.x0);
    T *out = tile.within(call_.out), *grad_x0 = tile.within(call_.grad_x0);
    const T* earlier_grad_x0 = tile.within(call_.earlier_grad_x0);
    Kept<T>* saved = tile.template within<Kept<T>>(call_.slopes);
    const int32_t num_columns = call_.adjacency.columns;
    const auto* terms = static_cast<const NodeTerm<A>*>(call_.row_terms);
    const int64_t heads = call_.heads;
    const bool has_gate = call_.gate, is_softmax = call_.softmax_terms, is_hub = group.kind == Rows::kHubs;
    const bool x0_is_x = call_.x0_is_x;
    const A eps = eps_, survivor = survivor_;
    const bool streamed = streamed_, fetches_operands = call_.streamed;
    const int repeats = tile.repeats(),
              most_edges = tile.channels() * sizeof(T) >= kRunsFrom ? 2 * kRunEdges : INT32_MAX;
    const auto add_edges = edge_adder<kSlopes>(tile, group.head);

    for (int r = group.begin; r < group.end; ++r) {
      int64_t first = block_.starts[r];
      const int64_t end = block_.starts[r + 1];
      const bool resumes = is_hub || (AnyTile::kRepeats && end - first > most_edges);
      if constexpr (AnyTile::kRepeats)
        if (resumes && !is_hub) first = carry_runs<kSlopes>(tile, group.head, first, end);
      const int32_t row = block_.rows[r];
      A scale = terms ? survivor * terms[row * heads].scale : survivor;
      if (kPass == Pass::kValues && !terms && call_.row_scale)
        scale *= A(call_.row_scale[row]);  // a plain hub
      for (int repeat = 0; repeat < repeats; ++repeat) {
        const int64_t shift = repeat * AnyTile::kChannels, at = tile.offset(row) + shift;
        const int slot = tile.slot() + repeat * K;
        if (fetches_operands) {  // among the gathered rows, a processor loses track of these streams
          const int64_t later = tile.offset(block_.rows[r + kRowsAhead]) + shift;
          const auto read_once = [&](const auto* matrix)
                                     FF_INLINED { tile.template fetch<Keep::kBriefly>(matrix, later); };
          if (x0) read_once(x0);
          if (kBackward && earlier_grad_x0) read_once(earlier_grad_x0);
          if (kBackward) tile.fetch(x, later);
          if (kBackward && has_gate) read_once(saved), tile.fetch(gathered, later);
          if (!streamed) {
            tile.fetch(out, later);
            if (kPass == Pass::kValuesAndSlopes) tile.fetch(saved, later);
            if (kBackward && grad_x0) tile.fetch(grad_x0, later);
          }
        }
        V values[K] = {}, slopes[K] = {};
        if (__builtin_expect(resumes, false)) resume_sums<kSlopes>(slot, values, slopes);
        add_edges(first, end, shift, values, slopes);
        if (__builtin_expect(group.kind == Rows::kChunks, false)) {
          FF_UNROLLED(k, K) {
            partial(group.index + r, group.head, 0)[slot + k] = values[k];
            if (kSlopes) partial(group.index + r, group.head, 1)[slot + k] = slopes[k];
          }
          continue;
        }

        if (!kBackward && __builtin_expect(is_softmax, false)) {
          const SoftmaxSums<A> sums = softmax_sums(group, r);
          FF_UNROLLED(k, K) {
            const V factor = tile.of_heads(sums.factors() + group.head, k);
            values[k] *= factor;
            // Before rounding, as da = G.(S - out sum t') is a small difference.
            slopes[k] = slopes[k] * factor - tile.of_heads(sums.of_slopes() + group.head, k) * values[k];
          }
        }
        scale_and_round<K>(values, scale);
        if constexpr (kBackward) {
          const int held = r - group.begin;
          const auto own = [&](const auto* matrix) {
            return [&, matrix](int k) { return tile.get(matrix + at, k); };
          };
          const auto add = [&](int which, V lanes) {
            dots_[which][held] = slot ? dots_[which][held] + lanes : lanes;
          };
          if (kHeads > 1 || !has_gate) {
            FF_UNROLLED(head, kHeads) add(head, scale * tile.dot(own(x), lanes_of(slopes), head));
            tile.put(out + at, values, streamed);
            continue;
          }
          add(1, scale * tile.dot(own(x), lanes_of(slopes)));
          if (__builtin_expect(row < num_columns, true)) {
            V grad[K];
            FF_UNROLLED(k, K) grad[k] = tile.get(gathered + at, k);
            add(0, tile.dot(lanes_of(grad), own(saved)));
            if (x0) add(2, tile.dot(lanes_of(grad), own(x0)));
            FF_UNROLLED(k, K) grad[k] *= eps;
            if (earlier_grad_x0)
              FF_UNROLLED(k, K) grad[k] += tile.get(earlier_grad_x0 + at, k);
            if (grad_x0) tile.put(grad_x0 + at, grad, streamed);
            if (x0_is_x)
              FF_UNROLLED(k, K) values[k] += grad[k];
          } else {  // a source that is no target
            dots_[0][held] = dots_[2][held] = V{};
          }
          FF_UNROLLED(k, K) held_[held * vectors_ + slot + k] = values[k];
        } else {
          if (x0)
            FF_UNROLLED(k, K) values[k] += eps * tile.get(x0 + at, k);
          tile.put(out + at, values, streamed);
          if constexpr (sizeof(T) < sizeof(A))
            if (call_.unrounded_out)
              tile.put_unrounded(tile.template within<A>(call_.unrounded_out) + at, values);
          FF_UNROLLED(k, K) slopes[k] *= scale;
          if (kSlopes) tile.put(saved + at, slopes, streamed);
        }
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
    GateTile<A, AnyTile> gates;
    gates.load(tile, gate);
    for (int r = 0, vectors = vectors_; r < group.end - group.begin; ++r) {
      const V target = splat(as_target[r]), source = splat(as_source[r]);
      const V* held = held_ + r * vectors + tile.slot();
      T* row = out + tile.offset(block_.rows[group.begin + r]);
      for (int shift = 0; shift < tile.channels(); shift += AnyTile::kChannels, held += K) {
        if (AnyTile::kRepeats) gates.load(tile, gate + shift);
        V values[K];
        FF_UNROLLED(k, K) values[k] = held[k] + target * gates.of[0][k] + source * gates.of[1][k];
        tile.put(row + shift, values, streamed);
      }
    }
  }

  FF_INLINE V* partial(int64_t chunk, int head, int which) const {
    return reinterpret_cast<V*>(partials_.sums) + ((2 * chunk + which) * call_.heads + head) * vectors_;
  }
};

}  // namespace
}  // namespace fastfagcn

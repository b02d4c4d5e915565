// The weights of a block's edges. There is one for each slot: edge e has the slots from e * heads on.
#pragma once
#include "cpu/block.h"
#include "cpu/math.h"
#include "gates.h"

namespace fastfagcn {
namespace {

template <class A>
class WeighedBlock : public Block {
 public:
  A *values, *slopes;  // w t and w t', without the row's own scale
  // For the softmax's sums, which leave out w and count dropped edges: t, and t' (backward: t' D).
  A *bare_values, *bare_slopes;

  static size_t bytes(const Walk& walk) {
    return Block::bytes(walk) + slot_capacity(walk) * 4 * (sizeof(A) + sizeof(int32_t));
  }

  // `walk` outlives the block, and `memory` holds `bytes`.
  WeighedBlock(const Walk& walk, bool needs_ids, char* memory)
      : Block(walk, needs_ids || reads_ids(walk), walk.seed && !masks_edges(walk), memory),
        heads_(walk.heads) {
    const size_t size = slot_capacity(walk);
    values = reinterpret_cast<A*>(memory + Block::bytes(walk));
    slopes = values + size, bare_values = slopes + size, bare_slopes = bare_values + size;
    slot_columns_ = reinterpret_cast<int32_t*>(bare_slopes + size);
    slot_ids_ = slot_columns_ + size, slot_edges_ = slot_ids_ + size, head_of_ = slot_edges_ + size;
    for (int slot = 0; slot < heads_ + kEdgeLanes; ++slot) head_of_[slot] = slot % heads_;
  }

  int64_t take(int64_t first, int64_t last) {
    const int64_t next = Block::take(first, last);
    weighed_ = 0;
    if (walk_.gate_kind == GateKind::kNone) return next;
    if (heads_ > 1) {
      if (walk_.column_terms && !has_runs_of_terms()) number_slots(columns, heads_, slot_columns_);
      if (walk_.edge_scores || walk_.seed) number_slots(ids, heads_, slot_ids_);
      if (walk_.weights) number_slots(weight_ids, 1, slot_edges_);
    }
    if (walk_.row_terms) spread(static_cast<const NodeTerm<A>*>(walk_.row_terms), values);
    if (walk_.softmax_terms && !walk_.backward)
      spread(static_cast<const SoftmaxTerm<A>*>(walk_.softmax_terms), bare_values);
    return next;
  }

  // Fills the weights at least up to edge `end`. Done a little at a time, this arithmetic overlaps with the
  // wait for gathered rows.
  void weigh(int end) {
    fetch_upcoming(end);
    if (walk_.gate_kind == GateKind::kNone) return weigh_plainly(end);
    FF_WITH_GATE(walk_.gate_kind, weigh_gates, int64_t{end} * heads_)
  }

 private:
  using V = Vec<A>;
  using Ids = typename VectorOf<uint32_t, kLanes<A> * sizeof(uint32_t)>::type;
  static constexpr int W = kLanes<A>;
  static constexpr int kWeighed = 4;  // vectors of gates at a time

  const int heads_;
  // With several heads, each slot's place in the tables of (column, head), of (edge, head), and of edges.
  int32_t *slot_columns_, *slot_ids_, *slot_edges_;
  int32_t* head_of_;  // slot % heads, for the first slots
  int64_t weighed_;

  // A dropped edge must stay, with weight 0, where another head may keep it or a denominator counts it.
  static bool masks_edges(const Walk& walk) { return walk.seed && (walk.heads > 1 || walk.softmax_terms); }

  static bool reads_ids(const Walk& walk) {
    return (walk.weights && !walk.weights_are_listed) || walk.edge_scores || masks_edges(walk);
  }

  // Whether each vector of pairs belongs to one column, and a shift finds it. Slots then need no numbers.
  bool has_runs_of_terms() const { return heads_ >= larger(W / 2, 2) && (heads_ & (heads_ - 1)) == 0; }

  static size_t slot_capacity(const Walk& walk) {
    return size_t(ceil_div((most_edges(walk) + 1) * walk.heads + 2 * kLookAhead, 64)) * 64;
  }

  // Each slot gets `stride` times its edge's number, plus its head unless the stride is 1.
  void number_slots(const int32_t* numbers, uint32_t stride, int32_t* to) const {
    const uint32_t heads = heads_, per_head = stride > 1;
    const Words lanes = Words(lane_numbers<Words>());
    const int count = num_edges;
    // Each write covers whole edges, and the next one overwrites its excess.
    if (heads <= kEdgeLanes) {
      const Words own_heads = read<Words>(head_of_) * per_head;
      const auto own_edges = LaneMask<Words>(lanes / heads);
      for (int e = 0, step = kEdgeLanes / heads; e < count; e += step)
        write(to + e * heads, permute(read<Words>(numbers + e), own_edges) * stride + own_heads);
    } else {
      for (int64_t e = 0; e < count; ++e)
        for (uint32_t head = 0; head < heads; head += kEdgeLanes)
          write(to + e * heads + head, numbers[e] * stride + (head + lanes) * per_head);
    }
    to += int64_t{count} * heads;
    for (int slot = 0; slot < kLookAhead; slot += kEdgeLanes) write(to + slot, Words{});
  }

  // Each slot gets the first number of its row's pair. The next row overwrites the excess, which spares
  // branches.
  template <class Pair>
  void spread(const Pair* pairs, A* to) const {
    if (heads_ > 1) spread_heads(pairs, to);
    else if (2 * num_edges > num_rows * W) spread_one_head<3>(pairs, to);
    else spread_one_head<1>(pairs, to);
    FF_UNROLLED(i, kWeighed) store(to + int64_t{num_edges} * heads_ + i * W, V{});
  }

  template <int kVectors, class Pair>
  void spread_one_head(const Pair* pairs, A* to) const {
    for (int r = 0, last = num_rows; r < last; ++r) {
      const V number = splat(read<A>(pairs + rows[r]));
      const int end = starts[r + 1];
      int e = starts[r];
      do {
        FF_UNROLLED(i, kVectors) store(to + e + i * W, number);
      } while (__builtin_expect((e += kVectors * W) < end, false));
    }
  }

  template <class Pair>
  void spread_heads(const Pair* pairs, A* to) const {
    const int64_t heads = heads_, step = heads <= W ? W / heads * heads : heads;  // whole edges
    if (heads <= W) {
      for (int r = 0, last = num_rows; r < last; ++r) {
        V numbers, unused;
        pick_pairs(pairs + rows[r] * heads, head_of_, numbers, unused);
        int64_t slot = starts[r] * heads;
        const int64_t end = starts[r + 1] * heads;
        do {
          FF_UNROLLED(i, 4) store(to + slot + i * step, numbers);
        } while ((slot += 4 * step) < end);
      }
      return;
    }
    for (int r = 0, last = num_rows; r < last; ++r)
      for (int head = 0; head < heads; head += W) {
        V numbers, unused;
        pick_pairs(pairs + rows[r] * heads, head_of_ + head, numbers, unused);
        for (int64_t slot = starts[r] * heads + head, end = starts[r + 1] * heads; slot < end; slot += step)
          store(to + slot, numbers);
      }
  }

  // A vector of a table of (item, head). With enough heads, its entries lie side by side.
  template <class E>
  FF_INLINE V pick_slots(const E* table, const int32_t* indices) const {
    constexpr int kCount = sizeof(V) / sizeof(E);
    if (heads_ % kCount == 0) return read<V>(table + *indices);
    if (kCount > 2 && heads_ % larger(kCount / 2, 1) == 0)
      return join_halves<V>(table + *indices, table + indices[kCount / 2]);
    return pick<V>(table, indices);
  }

  template <class Pair>
  FF_INLINE void pick_pairs(const Pair* table, const int32_t* indices, V& first, V& second) const {
    const V low = pick_slots(table, indices), high = pick_slots(table, indices + W / 2);
    first = alternate_lanes<0>(low, high), second = alternate_lanes<1>(low, high);
  }

  // Listed weights mostly lie side by side, and so do those of edges that were given in order.
  static FF_INLINE V pick_weights(const A* weights, const int32_t* indices) {
    const bool is_run =
        bits_of(read<Words>(indices) - Words(lane_numbers<Words>()) != uint32_t(*indices)) == 0;
    return is_run ? load(weights + *indices) : pick<V>(weights, indices);
  }

  void weigh_plainly(int end) {
    const auto* terms = static_cast<const NodeTerm<A>*>(walk_.column_terms);
    const auto* weights = static_cast<const A*>(walk_.weights);
    const int32_t *const of_column = columns, *const of_edge = weight_ids;
    A* const to = values;
    int64_t e = weighed_;
    for (; e < end; e += W) {
      V weight = splat(A{1});
      if (terms)
        weight = alternate_lanes<1>(pick<V>(terms, of_column + e), pick<V>(terms, of_column + e + W / 2));
      if (weights) weight *= pick_weights(weights, of_edge + e);
      store(to + e, weight);
    }
    weighed_ = e;
  }

  template <GateKind kGate>
  FF_NOINLINE void weigh_gates(int64_t end) {
    constexpr bool kSoftmax = kGate == GateKind::kSoftmax;
    // Copies, so that the compiler need not fear that a store to the weights changes them.
    const auto* terms = static_cast<const NodeTerm<A>*>(walk_.column_terms);
    const auto* softmax_terms = static_cast<const SoftmaxTerm<A>*>(walk_.softmax_terms);
    const auto *weights = static_cast<const A*>(walk_.weights),
               *edge_scores = static_cast<const A*>(walk_.edge_scores);
    const bool has_heads = heads_ > 1, masks = masks_edges(walk_), backward = walk_.backward;
    const int32_t *of_column = has_heads ? slot_columns_ : columns, *of_id = has_heads ? slot_ids_ : ids,
                  *of_edge = has_heads ? slot_edges_ : weight_ids;
    A *const to_values = values, *const to_slopes = slopes;
    const Dropout dropout(walk_);
    const A negative_slope = A(walk_.negative_slope);
    const int64_t heads = heads_, last = num_edges;
    const bool fetches_terms =
        terms && has_heads &&
        walk_.adjacency.columns * heads * int64_t{sizeof *terms} > walk_.core_cache_bytes / 2;
    const int shift = has_runs_of_terms() ? __builtin_ctz(heads_) : 0;
    const auto pick_of_columns = [&, columns = columns](const auto* table, int64_t slot, V& one,
                                                        V& other) FF_INLINED {
      if (!shift) return pick_pairs(table, of_column + slot, one, other);
      const auto run = [&](int64_t at) FF_INLINED {
        return read<V>(table + columns[at >> shift] * heads + (at & (heads - 1)));
      };
      const V low = run(slot), high = run(slot + W / 2);
      one = alternate_lanes<0>(low, high), other = alternate_lanes<1>(low, high);
    };
    int64_t first = weighed_, fetched = has_heads ? first / heads : first;
    for (; first < end; first += kWeighed * W) {
      V t[kWeighed], slope[kWeighed], weight[kWeighed], peak[kWeighed] = {}, dot[kWeighed];
      if (terms)
        FF_UNROLLED(i, kWeighed) {
          pick_of_columns(terms, first + i * W, t[i], weight[i]);
          t[i] += load(to_values + first + i * W);
        }
      else
        FF_UNROLLED(i, kWeighed) t[i] = V{}, weight[i] = splat(A{1});
      if (edge_scores)
        FF_UNROLLED(i, kWeighed) t[i] += pick_slots(edge_scores, of_id + first + i * W);
      if (edge_scores || fetches_terms)  // In one direction the ids are scattered, and columns always are.
        for (; fetched * heads < first + kWeighed * W && fetched < last; ++fetched) {
          const int64_t soon = fetched + kLookAhead - 1;
          if (edge_scores) prefetch(edge_scores, ids[soon] * heads * int64_t{sizeof(A)});
          if (fetches_terms) prefetch(terms, columns[soon] * heads * int64_t{sizeof *terms});
          if (kSoftmax && fetches_terms && backward)
            prefetch(softmax_terms, columns[soon] * heads * int64_t{sizeof *terms});
        }
      if (weights)
        FF_UNROLLED(i, kWeighed) weight[i] *= pick<V>(weights, of_edge + first + i * W);
      if (masks)
        FF_UNROLLED(i, kWeighed)  // true is -1
          weight[i] *= -__builtin_convertvector(dropout.keeps(read<Ids>(of_id + first + i * W)), V);
      if constexpr (kSoftmax)
        FF_UNROLLED(i, kWeighed) {
          if (backward) pick_of_columns(softmax_terms, first + i * W, peak[i], dot[i]);
          else peak[i] = load(bare_values + first + i * W), dot[i] = splat(A{1});
        }
      apply_gate<kGate, VectorMath>(t, slope, peak, negative_slope);
      FF_UNROLLED(i, kWeighed) {
        const int64_t slot = first + i * W;
        store(to_values + slot, weight[i] * t[i]), store(to_slopes + slot, weight[i] * slope[i]);
        if constexpr (kSoftmax) store(bare_values + slot, t[i]), store(bare_slopes + slot, slope[i] * dot[i]);
      }
    }
    weighed_ = first;
  }
};

}  // namespace
}  // namespace fastfagcn

// A whole call of the gather: its working memory, and the order of its kernels.
#pragma once
#include "cuda/edge_dot.cuh"
#include "cuda/gather.cuh"

namespace fastfagcn {
namespace {

template <class T>
Gather plan_gather(const Aggregate& call, Allocator& allocator) {
  using A = Acc<T>;
  const Adjacency& adjacency = call.adjacency;
  const RowLayout layout(call.width, kPerLane<T>, call.tile_bytes / 16,
                         {call.gathered, call.gate, call.x0, call.out, call.slopes, call.x, call.grad_x0,
                          call.earlier_grad_x0, call.unrounded_out, call.saved_out});
  const size_t planes = size_t(call.batch) * call.heads, chunks = adjacency.num_chunks * planes;
  const size_t rows = adjacency.rows * planes, columns = adjacency.columns * planes;
  const bool has_gate = call.grad_parameters, is_tiled = call.backward && layout.tiles > 1;
  // Few enough warps to be resident together on a large GPU, each with enough rows that its sums stay small
  // beside the features.
  const int64_t warps = ceil_div(rows * layout.group, 32 * kRowsInFlight);
  const int parts = int(smaller<int64_t>(warps <= 512 ? warps : larger<int64_t>(512, warps / 4),
                                         larger(2048 / layout.tiles, 1)));
  const int gradient_kinds = has_gate ? (call.x0 ? 3 : 2) : is_tiled;
  const bool widens_out = has_gate && is_tiled && !kKeptAsIs<T>;
  Arena arena;
  const size_t repacked = arena.reserve(layout.aligned ? 0 : columns * layout.vectors * sizeof(uint4));
  const size_t partials = arena.reserve(chunks * 2 * layout.vectors * sizeof(Channels<T>));
  const size_t softmax_partials = arena.reserve(call.softmax_terms ? chunks * 2 * sizeof(A) : 0);
  const size_t row_gradients = arena.reserve(rows * layout.tiles * gradient_kinds * sizeof(A));
  const size_t partial_out = arena.reserve(widens_out ? rows * call.width * sizeof(A) : 0);
  const size_t gate_sums = arena.reserve(has_gate ? size_t(parts) * (2 * call.width + 2) * sizeof(A) : 0);
  char* const memory = arena.bytes ? allocator.allocate(arena.bytes) : nullptr;
  return {call,
          layout,
          adjacency.num_items(),
          int(rows),
          int(columns),
          survivor_scale(call.dropout),
          layout.aligned ? nullptr : reinterpret_cast<uint4*>(memory + repacked),
          memory + partials,
          memory + softmax_partials,
          gradient_kinds ? memory + row_gradients : call.grad_row_scores,
          widens_out ? memory + partial_out : call.out,
          memory + gate_sums,
          parts};
}

template <class T, Pass kPass, bool kGeneral>
void launch_pass(const Gather& gather) {
  using A = Acc<T>;
  const Aggregate& call = gather.call;
  const RowLayout& layout = gather.layout;
  const int64_t planes = int64_t{call.batch} * call.heads;
  const int64_t items = gather.num_items * planes, hubs = call.adjacency.num_hubs * planes;
  const auto run = [&](auto kernel, int64_t threads, int tiles = 1) {
    launch(kernel, threads, tiles, call.executor, gather);
  };
  if (!layout.aligned || fills_terms(call))
    run(prepare_nodes<T, kGeneral>,
        ceil_div(larger(gather.num_rows, gather.num_columns), kNodesPerGroup) * layout.group);
  if (call.softmax_terms && !call.backward)
    run(find_peaks<A>, items * layout.group), run(merge_peaks<A>, hubs);
  if (call.has_given_scores && call.backward)
    run(differentiate_targets<T>, int64_t{gather.num_columns} * layout.group);
  run(gather_rows<T, kPass, kGeneral>, items * layout.group, layout.tiles);
  run(merge_hubs<T, kPass, kGeneral>, hubs * 32, layout.tiles);
  if (call.has_given_scores && call.backward && layout.tiles > 1) run(sum_tiles<A>, gather.num_rows);
  if (!call.grad_parameters) return;
  const int parameters = 2 * call.width + 2;
  run(layout.tiles > 1 ? sum_gate_gradient<T, true> : sum_gate_gradient<T, false>, gather.parts * int64_t{32},
      layout.tiles);
  launch(finish_gate_gradient<A>, parameters * int64_t{32}, 1, call.executor,
         static_cast<const A*>(gather.gate_sums), gather.parts, parameters,
         static_cast<A*>(call.grad_parameters));
}

template <class T, bool kGeneral>
void launch_variant(const Gather& gather) {
  if (gather.call.backward) launch_pass<T, Pass::kBackward, kGeneral>(gather);
  else if (gather.call.slopes) launch_pass<T, Pass::kValuesAndSlopes, kGeneral>(gather);
  else launch_pass<T, Pass::kValues, kGeneral>(gather);
}

template <class T>
void aggregate(const Aggregate& call, Allocator& allocator) {
  const Gather gather = plan_gather<T>(call, allocator);
  is_general(call) || call.has_given_scores ? launch_variant<T, true>(gather)
                                            : launch_variant<T, false>(gather);
  if (call.grad_edge_scores) edge_dot<T>(edge_gradient_of(call));
}

}  // namespace
}  // namespace fastfagcn
